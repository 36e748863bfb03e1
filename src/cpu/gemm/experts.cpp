// The paths of a layer's call, and the dense GEMM.

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/gemm/grouped_gemm.h"

namespace switchglu::cpu {

namespace {

// The fused path. In the first pass a thread owns a block of gate and up for one M-tile, and leaves
// their activation staged for down. In the second it owns some columns of y for all tokens, and
// adds every expert's part to them in the experts' order, so no pair's row is ever stored.

struct FusedWorkspace {
  FusedWorkspace(Arena& arena, const GluSpec& spec, int tokens, int top_k)
      : m_tiles(arena, tokens * top_k, static_cast<int>(spec.experts())),
        x(arena, spec.gate, rows_of_x(spec, tokens, top_k)),
        intermediate(arena, spec.down, tokens * top_k),
        sums(arena.take<BlockRow>(std::int64_t{Layout(spec.down).blocks} * tokens)) {}

  MTiles m_tiles;
  StagedRows x;
  StagedRows intermediate;
  BlockRow* sums;  ///< [blocks, tokens]
};

/// Computes blocks `first` to `end` of y. A thread's first task finds the intermediate rows in
/// others' caches.
void sum_experts(const ExpertCall& call, const FusedWorkspace& workspace, const GroupedGemm& down,
                 int first, int end, bool is_first) {
  const Routing& routing = call.routing;
  const auto sums = [&](int block) {
    return workspace.sums + std::int64_t{block} * routing.tokens;
  };
  std::fill(sums(first), sums(end), BlockRow{});

  TileRows outputs;
  const std::span<const MTile> m_tiles = workspace.m_tiles.all();
  for (const MTile& m_tile : m_tiles) {
    const std::byte* next_tile = &m_tile == &m_tiles.back()
                                     ? down.address(m_tiles.front().expert, end)
                                     : down.address((&m_tile + 1)->expert, first);
    if (is_first && &m_tile != &m_tiles.back()) down.prefetch_inputs(*(&m_tile + 1));
    for (int block = first; block < end; ++block) {
      down.multiply(m_tile, block, outputs.data(), block + 1 == end ? next_tile : nullptr);
      for (int i = 0; i < m_tile.count; ++i) {
        const int pair = m_tile.pairs[i];
        add_scaled(sums(block)[pair / routing.top_k], routing.score(pair), outputs[i]);
      }
    }
  }

  for (int token = 0; token < routing.tokens; ++token) {
    for (int block = first; block < end; ++block) {
      write_y(call, call.dtype, down.layout(), token, block, sums(block)[token]);
    }
  }
}

/// This last pass leaves its barrier to the region. A wide task reads the intermediate rows less
/// often, and several tasks for each thread even out delays.
void multiply_and_sum(WorkStealer& stealer, const ExpertCall& call, const FusedWorkspace& workspace,
                      const GroupedGemm& down) {
  constexpr int kTasksPerThread = 4;
  const int blocks = down.layout().blocks;
  const int tasks = std::min(blocks, kTasksPerThread * stealer.threads());
  bool is_first = true;
  stealer.run(tasks, [&](int task) {
    sum_experts(call, workspace, down, blocks * task / tasks, blocks * (task + 1) / tasks,
                std::exchange(is_first, false));
  });
}

void run_fused(const Kernels& kernels, const ExpertBank& weights, const ExpertCall& call,
               void* buffer) {
  const int top_k = call.routing.top_k;
  Arena arena(buffer);
  FusedWorkspace workspace(arena, weights.spec(), call.routing.tokens, top_k);
  const GroupedGemm gate(weights.gate, kernels, workspace.x, row_of_x(call), top_k);
  const GroupedGemm up(weights.up, kernels, workspace.x, row_of_x(call), top_k);
  const GroupedGemm down(weights.down, kernels, workspace.intermediate, RowOf::kSortedPair, top_k);
  WorkStealer stealer(thread_count());
  const bool has_gate = weights.activation.has_gate();
  run_passes(call, workspace.m_tiles, gate, [&] {
    for_each_block(stealer, workspace.m_tiles, gate.layout().blocks,
                   [&](const MTile& m_tile, int block) {
                     TileRows gates;
                     TileRows ups;
                     if (has_gate)
                       gate.multiply(m_tile, block, gates.data(), up.address(m_tile.expert, block));
                     up.multiply(m_tile, block, ups.data(), gate.address(m_tile.expert, block + 1));
                     BlockRow* rows = has_gate ? gates.data() : ups.data();
                     kernels.activate(weights.activation, rows, ups.data(), m_tile.count);
                     for (int i = 0; i < m_tile.count; ++i)
                       down.stage(rows[i], block, m_tile.first + i);
                   });
    if (call.routing.scores != nullptr) {
      multiply_and_sum(stealer, call, workspace, down);
    } else {
      multiply_into_y(stealer, call, call.dtype, workspace.m_tiles, down);
    }
  });
}

// The unfused path: three grouped GEMMs, each of which leaves its rows in the workspace in sorted
// order, with the activation and the sum as passes of their own.

/// A GEMM's outputs, as [blocks, sorted pairs].
class Outputs {
 public:
  Outputs(Arena& arena, const MatrixSpec& spec, int pairs)
      : pairs_(pairs), rows_(arena.take<BlockRow>(Layout(spec).blocks * pairs_)) {}

  [[nodiscard]] BlockRow* at(int block, int place) const { return rows_ + block * pairs_ + place; }

 private:
  std::int64_t pairs_;
  BlockRow* rows_;
};

/// Returns whether up can read the rows of x that were staged for gate.
bool shares_x(const GluSpec& spec) {
  return spec.up.format == spec.gate.format && spec.up.column_order != ColumnOrder::kPermuted;
}

struct UnfusedWorkspace {
  UnfusedWorkspace(Arena& arena, const GluSpec& spec, int tokens, int top_k)
      : m_tiles(arena, tokens * top_k, static_cast<int>(spec.experts())),
        gate_x(arena, spec.gate, rows_of_x(spec, tokens, top_k)),
        up_x(shares_x(spec) ? gate_x : StagedRows(arena, spec.up, rows_of_x(spec, tokens, top_k))),
        intermediate(arena, spec.down, tokens * top_k),
        gate(arena, spec.gate, tokens * top_k),
        up(spec.has_gate() ? Outputs(arena, spec.up, tokens * top_k) : gate),
        down(arena, spec.down, tokens * top_k) {}

  MTiles m_tiles;
  StagedRows gate_x, up_x, intermediate;
  Outputs gate, up, down;
};

void multiply(WorkStealer& stealer, const MTiles& m_tiles, const GroupedGemm& gemm,
              const Outputs& outputs) {
  for_each_block(stealer, m_tiles, gemm.layout().blocks, [&](const MTile& m_tile, int block) {
    gemm.multiply(m_tile, block, outputs.at(block, m_tile.first));
  });
}

/// This pass sums each token's rows, in the order of its slots.
void unsort_and_sum(const ExpertCall& call, const UnfusedWorkspace& workspace,
                    const Layout& layout) {
  const Routing& routing = call.routing;
#pragma omp for collapse(2) schedule(static)
  for (int block = 0; block < layout.blocks; ++block) {
    for (int token = 0; token < routing.tokens; ++token) {
      BlockRow sum{};
      for (int pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
        if (routing.expert(pair) == kNoId) continue;
        const int place = workspace.m_tiles.place_of(pair);
        add_scaled(sum, routing.score(pair), *workspace.down.at(block, place));
      }
      write_y(call, call.dtype, layout, token, block, sum);
    }
  }
}

void run_unfused(const Kernels& kernels, const ExpertBank& weights, const ExpertCall& call,
                 void* buffer) {
  const int top_k = call.routing.top_k;
  Arena arena(buffer);
  UnfusedWorkspace workspace(arena, weights.spec(), call.routing.tokens, top_k);
  const GroupedGemm gate(weights.gate, kernels, workspace.gate_x, row_of_x(call), top_k);
  const GroupedGemm up(weights.up, kernels, workspace.up_x, row_of_x(call), top_k);
  const GroupedGemm down(weights.down, kernels, workspace.intermediate, RowOf::kSortedPair, top_k);
  WorkStealer stealer(thread_count());
  run_passes(call, workspace.m_tiles, gate, [&] {
    if (!shares_x(weights.spec())) stage_x(call, call.up_x != nullptr ? call.up_x : call.x, up);
    multiply(stealer, workspace.m_tiles, gate, workspace.gate);
    if (weights.activation.has_gate()) multiply(stealer, workspace.m_tiles, up, workspace.up);
    for_each_block(stealer, workspace.m_tiles, gate.layout().blocks,
                   [&](const MTile& m_tile, int block) {
                     BlockRow* gates = workspace.gate.at(block, m_tile.first);
                     kernels.activate(weights.activation, gates,
                                      workspace.up.at(block, m_tile.first), m_tile.count);
                     for (int i = 0; i < m_tile.count; ++i)
                       down.stage(gates[i], block, m_tile.first + i);
                   });
    if (call.routing.scores != nullptr) {
      multiply(stealer, workspace.m_tiles, down, workspace.down);
      unsort_and_sum(call, workspace, down.layout());
    } else {
      multiply_into_y(stealer, call, call.dtype, workspace.m_tiles, down);
    }
  });
}

// One projection.

struct ProjectionWorkspace {
  ProjectionWorkspace(Arena& arena, const MatrixSpec& spec, int tokens, int top_k)
      : m_tiles(arena, tokens * top_k, static_cast<int>(spec.experts)),
        x(arena, spec, tokens * top_k) {}

  MTiles m_tiles;
  StagedRows x;  ///< a plan does not know whether x has a row for each token or each pair
};

/// A dense GEMM stages so many tokens at a time.
constexpr int kDenseTokens = 8 * kMaxTileM;

void run_projection(const Kernels& kernels, const PackedMatrix& weights, const ExpertCall& call,
                    DType y_type, void* buffer) {
  const int top_k = call.routing.top_k;
  Arena arena(buffer);
  ProjectionWorkspace workspace(arena, weights.spec, call.routing.tokens, top_k);
  const GroupedGemm gemm(weights, kernels, workspace.x, row_of_x(call), top_k);
  WorkStealer stealer(thread_count());
  run_passes(call, workspace.m_tiles, gemm,
             [&] { multiply_into_y(stealer, call, y_type, workspace.m_tiles, gemm); });
}

template <class Workspace, class Spec>
std::size_t bytes_of(const Spec& spec, const Routing& routing) {
  Arena arena;
  const Workspace workspace(arena, spec, routing.tokens, routing.top_k);
  return arena.used();
}

}  // namespace

CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call, const OpContext& context) {
  CallPlan chosen = choose_kernel(spec.gate, !spec.exceeds(call.dtype), call, context);
  chosen.workspace_bytes = path == Path::kFused ? bytes_of<FusedWorkspace>(spec, call.routing)
                                                : bytes_of<UnfusedWorkspace>(spec, call.routing);
  return chosen;
}

CallPlan plan(const MatrixSpec& spec, const ExpertCall& call, const OpContext& context) {
  CallPlan chosen = choose_kernel(spec, !spec.exceeds(call.dtype), call, context.exact());
  chosen.workspace_bytes = bytes_of<ProjectionWorkspace>(spec, call.routing);
  return chosen;
}

void run(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
         const OpContext& context) {
  (plan.path == Path::kFused ? run_fused : run_unfused)(kernels_of(plan), weights, call,
                                                        context.workspace);
}

void run(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
         const OpContext& context) {
  run_projection(kernels_of(plan), weights, call, call.dtype, context.workspace);
}

std::size_t workspace_of(const Gemm& op) {
  return bytes_of<ProjectionWorkspace>(op.weights.spec,
                                       {.tokens = std::min(op.tokens, kDenseTokens), .top_k = 1});
}

void run(const Gemm& op, const OpContext& context) {
  const MatrixSpec& spec = op.weights.spec;
  if (ThreadPool* pool = ThreadPool::current(); pool != nullptr && op.next != nullptr) {
    pool->prefetch({op.next->data, static_cast<std::size_t>(Layout(op.next->spec).bias_at)});
  }
  ExpertCall call = op.call();
  const Kernels& kernels =
      kernels_of(choose_kernel(spec, !spec.exceeds(op.dtype), call, context.exact()));
  for (int first = 0; first < op.tokens; first += kDenseTokens) {
    call.routing.tokens = std::min(op.tokens - first, kDenseTokens);
    call.x = static_cast<const std::byte*>(op.x) + first * spec.columns * size_of(op.dtype);
    call.y = static_cast<std::byte*>(op.y) + first * spec.rows * size_of(op.y_type);
    run_projection(kernels, op.weights, call, op.y_type, context.workspace);
  }
}

}  // namespace switchglu::cpu
