#include "cpu/passes.h"
#include "cpu/paths.h"
#include "cpu/processor.h"

namespace switchglu::cpu::linear {
namespace {

struct Workspace {
  Workspace(Arena& arena, const MatrixSpec& spec, int tokens, int top_k)
      : batches(arena, tokens * top_k, static_cast<int>(spec.experts)),
        x(arena, spec, tokens * top_k) {}

  Batches batches;
  StagedRows x;  ///< a plan does not know whether x has a row for each token or each pair
};

}  // namespace

std::size_t workspace_bytes(const MatrixSpec& spec, int tokens, int top_k) {
  Arena arena;
  const Workspace workspace(arena, spec, tokens, top_k);
  return arena.used();
}

void run(const Kernels& kernels, const PackedMatrix& weights, const Call& call) {
  const int top_k = call.routing.top_k;
  Arena arena(call.workspace);
  Workspace workspace(arena, weights.spec, call.routing.tokens, top_k);
  const Product product(weights, kernels, workspace.x,
                        call.x_per_pair ? RowOf::kPair : RowOf::kToken, top_k);
  Dealer dealer(thread_count());
#pragma omp parallel num_threads( \
        thread_count()) if (is_worth_threads(call.routing.pairs(), weights.spec))
  {
    prepare(call, workspace.batches, product);
    multiply_into_y(dealer, call, workspace.batches, product);
  }
}

}  // namespace switchglu::cpu::linear
