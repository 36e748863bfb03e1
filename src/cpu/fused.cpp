// The fused path. In the first pass a thread owns a block of gate and up for one batch, and leaves
// their activation staged for down. In the second it owns some columns of y for all tokens, and
// adds every expert's part to them in the experts' order, so no pair's row is ever stored.

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/passes.h"
#include "cpu/paths.h"

namespace switchglu::cpu::fused {
namespace {

struct Workspace {
  Workspace(Arena& arena, const GluSpec& spec, int tokens, int top_k)
      : batches(arena, tokens * top_k, static_cast<int>(spec.experts())),
        x(arena, spec.gate, rows_of_x(spec, tokens, top_k)),
        hidden(arena, spec.down, tokens * top_k),
        sums(arena.take<BlockRow>(std::int64_t{Layout(spec.down).blocks} * tokens)) {}

  Batches batches;
  StagedRows x;
  StagedRows hidden;
  BlockRow* sums;  ///< [blocks, tokens]
};

/// Blocks `first` to `end` of y. A thread's first share finds the hidden rows in others' caches.
void sum_experts(const Call& call, const Workspace& workspace, const Product& down, int first,
                 int end, bool is_first) {
  const Routing& routing = call.routing;
  const auto sums = [&](int block) {
    return workspace.sums + std::int64_t{block} * routing.tokens;
  };
  std::fill(sums(first), sums(end), BlockRow{});

  BatchRows outputs;
  const std::span<const Batch> batches = workspace.batches.all();
  for (const Batch& batch : batches) {
    const std::byte* next_batch = &batch == &batches.back()
                                      ? down.address(batches.front().expert, end)
                                      : down.address((&batch + 1)->expert, first);
    if (is_first && &batch != &batches.back()) down.prefetch_inputs(*(&batch + 1));
    for (int block = first; block < end; ++block) {
      down.multiply(batch, block, outputs.data(), block + 1 == end ? next_batch : nullptr);
      for (int i = 0; i < batch.count; ++i) {
        const int pair = batch.pairs[i];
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

/// The last pass, which leaves its barrier to the region. A wide share of y reads the hidden rows
/// less often; several a thread even out delays.
void multiply_and_sum(Dealer& dealer, const Call& call, const Workspace& workspace,
                      const Product& down) {
  constexpr int kSharesPerThread = 4;
  const int blocks = down.layout().blocks;
  const int shares = std::min(blocks, kSharesPerThread * dealer.threads());
  bool is_first = true;
  dealer.deal(shares, [&](int share) {
    sum_experts(call, workspace, down, blocks * share / shares, blocks * (share + 1) / shares,
                std::exchange(is_first, false));
  });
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
  const Product gate(weights.gate, kernels, workspace.x, row_of_x(call), top_k);
  const Product up(weights.up, kernels, workspace.x, row_of_x(call), top_k);
  const Product down(weights.down, kernels, workspace.hidden, RowOf::kSortedPair, top_k);
  Dealer dealer(thread_count());
  run_passes(call, workspace.batches, gate, [&] {
    for_each_block(dealer, workspace.batches, gate.layout().blocks,
                   [&](const Batch& batch, int block) {
                     BatchRows gates;
                     BatchRows ups;
                     gate.multiply(batch, block, gates.data(), up.address(batch.expert, block));
                     up.multiply(batch, block, ups.data(), gate.address(batch.expert, block + 1));
                     kernels.activate(weights.activation, gates.data(), ups.data(), batch.count);
                     for (int i = 0; i < batch.count; ++i)
                       down.stage(gates[i], block, batch.first + i);
                   });
    if (call.routing.scores != nullptr) {
      multiply_and_sum(dealer, call, workspace, down);
    } else {
      multiply_into_y(dealer, call, call.dtype, workspace.batches, down);
    }
  });
}

}  // namespace switchglu::cpu::fused
