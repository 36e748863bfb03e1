#include "backend/linear.h"

#include <algorithm>

#include "cpu/crew.h"
#include "cpu/passes.h"
#include "cpu/paths.h"

namespace switchglu::cpu::linear {
namespace {

struct Workspace {
  Workspace(Arena& arena, const MatrixSpec& spec, int tokens, int top_k)
      : batches(arena, tokens * top_k, static_cast<int>(spec.experts)),
        x(arena, spec, tokens * top_k) {}

  Batches batches;
  StagedRows x;  ///< a plan does not know whether x has a row for each token or each pair
};

/// A `Linear` stages so many tokens at a time.
constexpr int kPieceTokens = 8 * kMaxBatch;

void multiply(const Kernels& kernels, const PackedMatrix& weights, const Call& call, DType y_type) {
  const int top_k = call.routing.top_k;
  Arena arena(call.workspace);
  Workspace workspace(arena, weights.spec, call.routing.tokens, top_k);
  const Product product(weights, kernels, workspace.x, row_of_x(call), top_k);
  Dealer dealer(thread_count());
  run_passes(call, workspace.batches, product,
             [&] { multiply_into_y(dealer, call, y_type, workspace.batches, product); });
}

}  // namespace

std::size_t workspace_bytes(const MatrixSpec& spec, int tokens, int top_k) {
  Arena arena;
  const Workspace workspace(arena, spec, tokens, top_k);
  return arena.used();
}

void run(const Kernels& kernels, const PackedMatrix& weights, const Call& call) {
  multiply(kernels, weights, call, call.dtype);
}

std::size_t workspace_bytes(const Linear& linear) {
  return workspace_bytes(linear.weights.spec, std::min(linear.tokens, kPieceTokens), 1);
}

void run(const Kernels& kernels, const Linear& linear) {
  const MatrixSpec& spec = linear.weights.spec;
  if (Crew* crew = Crew::current(); crew != nullptr && linear.next != nullptr) {
    crew->read_ahead(
        {linear.next->data, static_cast<std::size_t>(Layout(linear.next->spec).bias_at)});
  }
  Call call = linear.call();
  for (int first = 0; first < linear.tokens; first += kPieceTokens) {
    call.routing.tokens = std::min(linear.tokens - first, kPieceTokens);
    call.x = static_cast<const std::byte*>(linear.x) + first * spec.columns * size_of(linear.dtype);
    call.y = static_cast<std::byte*>(linear.y) + first * spec.rows * size_of(linear.y_type);
    multiply(kernels, linear.weights, call, linear.y_type);
  }
}

}  // namespace switchglu::cpu::linear
