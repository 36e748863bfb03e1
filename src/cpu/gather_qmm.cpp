// The unfused path: three gathered products, each of which leaves its rows in the workspace in
// sorted order, with the activation and the sum as passes of their own.

#include "cpu/passes.h"
#include "cpu/paths.h"

namespace switchglu::cpu::gather_qmm {
namespace {

/// A product's outputs, as [blocks, sorted pairs].
class Outputs {
 public:
  Outputs(Arena& arena, const MatrixSpec& spec, int pairs)
      : pairs_(pairs), rows_(arena.take<BlockRow>(Layout(spec).blocks * pairs_)) {}

  [[nodiscard]] BlockRow* at(int block, int place) const { return rows_ + block * pairs_ + place; }

 private:
  std::int64_t pairs_;
  BlockRow* rows_;
};

/// Whether up can read the rows of x that were staged for gate.
bool shares_x(const GluSpec& spec) {
  return spec.up.format == spec.gate.format && spec.up.column_order != ColumnOrder::kPermuted;
}

struct Workspace {
  Workspace(Arena& arena, const GluSpec& spec, int tokens, int top_k)
      : batches(arena, tokens * top_k, static_cast<int>(spec.experts())),
        gate_x(arena, spec.gate, rows_of_x(spec, tokens, top_k)),
        up_x(shares_x(spec) ? gate_x : StagedRows(arena, spec.up, rows_of_x(spec, tokens, top_k))),
        hidden(arena, spec.down, tokens * top_k),
        gate(arena, spec.gate, tokens * top_k),
        up(arena, spec.up, tokens * top_k),
        down(arena, spec.down, tokens * top_k) {}

  Batches batches;
  StagedRows gate_x, up_x, hidden;
  Outputs gate, up, down;
};

/// A pass.
void multiply(Dealer& dealer, const Batches& batches, const Product& product,
              const Outputs& outputs) {
  for_each_block(dealer, batches, product.layout().blocks, [&](const Batch& batch, int block) {
    product.multiply(batch, block, outputs.at(block, batch.first));
  });
}

/// A pass that sums each token's rows, in the order of its slots.
void unsort_and_sum(const Call& call, const Workspace& workspace, const Layout& layout) {
  const Routing& routing = call.routing;
#pragma omp for collapse(2) schedule(static)
  for (int block = 0; block < layout.blocks; ++block) {
    for (int token = 0; token < routing.tokens; ++token) {
      BlockRow sum{};
      for (int pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
        if (routing.expert(pair) == Routing::kNoExpert) continue;
        const int place = workspace.batches.place_of(pair);
        add_scaled(sum, routing.score(pair), *workspace.down.at(block, place));
      }
      write_y(call, call.dtype, layout, token, block, sum);
    }
  }
}

}  // namespace

std::size_t workspace_bytes(const GluSpec& spec, int tokens, int top_k) {
  Arena arena;
  const Workspace workspace(arena, spec, tokens, top_k);
  return arena.used();
}

void run(const Kernels& kernels, const PackedGlu& weights, const Call& call) {
  const int top_k = call.routing.top_k;
  Arena arena(call.workspace);
  Workspace workspace(arena, weights.spec(), call.routing.tokens, top_k);
  const Product gate(weights.gate, kernels, workspace.gate_x, row_of_x(call), top_k);
  const Product up(weights.up, kernels, workspace.up_x, row_of_x(call), top_k);
  const Product down(weights.down, kernels, workspace.hidden, RowOf::kSortedPair, top_k);
  Dealer dealer(thread_count());
  run_passes(call, workspace.batches, gate, [&] {
    if (!shares_x(weights.spec())) stage_x(call, call.up_x != nullptr ? call.up_x : call.x, up);
    multiply(dealer, workspace.batches, gate, workspace.gate);
    multiply(dealer, workspace.batches, up, workspace.up);
    for_each_block(dealer, workspace.batches, gate.layout().blocks,
                   [&](const Batch& batch, int block) {
                     BlockRow* gates = workspace.gate.at(block, batch.first);
                     kernels.activate(weights.activation, gates,
                                      workspace.up.at(block, batch.first), batch.count);
                     for (int i = 0; i < batch.count; ++i)
                       down.stage(gates[i], block, batch.first + i);
                   });
    if (call.routing.scores != nullptr) {
      multiply(dealer, workspace.batches, down, workspace.down);
      unsort_and_sum(call, workspace, down.layout());
    } else {
      multiply_into_y(dealer, call, call.dtype, workspace.batches, down);
    }
  });
}

}  // namespace switchglu::cpu::gather_qmm
