#pragma once

// What the paths share. A *pass* is called by every thread of a parallel region, divides its work
// among them, and ends with a barrier. Each value has one writer, which computes it in a fixed
// order, so the division changes no bits.

#include <cstdint>

#include "backend/backend.h"
#include "cpu/batches.h"
#include "cpu/dealer.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace switchglu::cpu {

/// Whether a product is long enough to repay waking the other threads.
bool is_worth_threads(int pairs, const MatrixSpec& spec);

inline RowOf row_of_x(const Call& call) { return call.x_per_pair ? RowOf::kPair : RowOf::kToken; }
inline int rows_of_x(const GluSpec& spec, int tokens, int top_k) {
  return spec.gate.is_permuted() ? tokens * top_k : tokens;
}

/// A pass that stages the rows of `x`.
void stage_x(const Call& call, const void* x, const Product& product);

/// Sorts the pairs and stages the rows of x for `first`, and then has every thread call `passes`.
template <class Passes>
void run_passes(const Call& call, Batches& batches, const Product& first, const Passes& passes) {
  // One row takes one thread anyway, and before the region it needs no barrier.
  const bool is_one_row = call.routing.tokens == 1 && !call.x_per_pair;
  if (is_one_row) {
    batches.sort(call.routing);
    first.stage(call.x, call.dtype, 0, 0);
  }
  in_parallel(is_worth_threads(call.routing.pairs(), first.spec()), [&] {
    if (!is_one_row) {
#pragma omp single nowait
      batches.sort(call.routing);
      stage_x(call, call.x, first);
    }
    passes();
  });
}

/// Calls `task(batch, block)` for every batch and block.
template <class Task>
void deal_blocks(Dealer& dealer, const Batches& batches, int blocks, const Task& task) {
  dealer.deal(static_cast<int>(batches.all().size()) * blocks,
              [&](int i) { task(batches.all()[i / blocks], i % blocks); });
}

/// The same as a pass.
template <class Task>
void for_each_block(Dealer& dealer, const Batches& batches, int blocks, const Task& task) {
  deal_blocks(dealer, batches, blocks, task);
#pragma omp barrier
}

/// sum += score * values
inline void add_scaled(BlockRow& sum, float score, const BlockRow& values) {
#pragma omp simd
  for (int i = 0; i < kBlockRows; ++i) sum[i] += score * values[i];
}

/// Rounds a block of outputs into a row of the call's y, whose elements are of `y_type`.
void write_y(const Call& call, DType y_type, const Layout& layout, int row, int block,
             const BlockRow& values);

/// A last pass, which leaves its barrier to the region. It multiplies and writes each pair's own
/// row of y.
void multiply_into_y(Dealer& dealer, const Call& call, DType y_type, const Batches& batches,
                     const Product& product);

}  // namespace switchglu::cpu
