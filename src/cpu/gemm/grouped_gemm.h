#pragma once

// The grouped GEMM that every path is made of. A *pass* is called by every thread of a parallel
// region, divides its work among them, and ends with a barrier. Each value has one writer, which
// computes it in a fixed order, so the division changes no bits.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/arena.h"
#include "cpu/operators.h"
#include "cpu/threads.h"

namespace switchglu::cpu {

/// Pairs that go to the same expert, and are multiplied together.
struct MTile {
  int expert;
  int first;  ///< its place among the sorted pairs
  int count;
  const int* pairs;
};

/// A call's pairs, sorted by expert and then by number, and cut into M-tiles. Pairs without an
/// expert, and experts without a pair, appear in none.
class MTiles {
 public:
  MTiles(Arena& arena, int pairs, int experts);

  void sort(const Routing& routing);

  [[nodiscard]] std::span<const MTile> all() const { return {m_tiles_, count_}; }
  /// Returns where a pair that has an expert is among the sorted ones.
  [[nodiscard]] int place_of(int pair) const { return places_[pair]; }

 private:
  int* next_place_;  ///< for each expert
  int* places_;
  int* sorted_;
  MTile* m_tiles_;
  std::size_t count_ = 0;
};

/// An M-tile's outputs from one block.
using TileRows = std::array<BlockRow, kMaxTileM>;

/// Rows of a workspace that hold the inputs of a matrix, staged for its codec.
class StagedRows {
 public:
  StagedRows(Arena& arena, const MatrixSpec& spec, int rows);

  float* operator[](int row) const { return data_ + row * stride_; }

 private:
  std::int64_t stride_;
  float* data_;
};

/// Which row holds a pair's input.
enum class RowOf : std::uint8_t { kToken, kPair, kSortedPair };

/// One projection within one call: a matrix, its staged inputs and the kernels for its codec.
class GroupedGemm {
 public:
  GroupedGemm(const PackedMatrix& matrix, const Kernels& kernels, const StagedRows& inputs,
              RowOf row_of, int top_k);

  [[nodiscard]] const MatrixSpec& spec() const { return matrix_.spec; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// Stages row `from` of the caller's x.
  void stage(const void* x, DType dtype, int from, int row) const;
  /// Stages, as part of a row, a block of the previous GEMM's outputs.
  void stage(const BlockRow& values, int block, int row) const;

  [[nodiscard]] const std::byte* address(int expert, int block) const {
    return matrix_.data + expert * matrix_.slot_bytes + block * layout_.tile_bytes * kBlockTiles;
  }

  /// Prefetches sorted rows, which other threads have just staged. A large M-tile has time to wait
  /// for them.
  void prefetch_inputs(const MTile& m_tile) const;

  /// Multiplies one block. It prefetches the start of the block at `next`, or else of the one that
  /// follows in memory.
  void multiply(const MTile& m_tile, int block, BlockRow* outputs,
                const std::byte* next = nullptr) const;
  /// Multiplies only `count` tiles from `first`, which takes as long as a block but reads less.
  void multiply_tiles(const MTile& m_tile, int first, int count, BlockRow* outputs,
                      const std::byte* next = nullptr) const;

 private:
  const PackedMatrix& matrix_;
  Layout layout_;
  CodecKernels kernels_;
  StagedRows inputs_;
  RowOf row_of_;
  int top_k_;
};

/// Returns whether a GEMM is long enough to repay waking the other threads.
bool is_worth_threads(int pairs, const MatrixSpec& spec);

inline RowOf row_of_x(const ExpertCall& call) {
  return call.x_per_pair ? RowOf::kPair : RowOf::kToken;
}
inline int rows_of_x(const GluSpec& spec, int tokens, int top_k) {
  return spec.gate.is_permuted() ? tokens * top_k : tokens;
}

/// This pass stages the rows of `x`.
void stage_x(const ExpertCall& call, const void* x, const GroupedGemm& gemm);

/// Sorts the pairs and stages the rows of x for `first`, and then has every thread call `passes`.
template <class Passes>
void run_passes(const ExpertCall& call, MTiles& m_tiles, const GroupedGemm& first,
                const Passes& passes) {
  // One row takes one thread anyway, and before the region it needs no barrier.
  const bool is_one_row = call.routing.tokens == 1 && !call.x_per_pair;
  if (is_one_row) {
    m_tiles.sort(call.routing);
    first.stage(call.x, call.dtype, 0, 0);
  }
  in_parallel(is_worth_threads(call.routing.pairs(), first.spec()), [&] {
    if (!is_one_row) {
#pragma omp single nowait
      m_tiles.sort(call.routing);
      stage_x(call, call.x, first);
    }
    passes();
  });
}

/// Calls `task(m_tile, block)` for every M-tile and block.
template <class Task>
void steal_blocks(WorkStealer& stealer, const MTiles& m_tiles, int blocks, const Task& task) {
  stealer.run(static_cast<int>(m_tiles.all().size()) * blocks,
              [&](int i) { task(m_tiles.all()[i / blocks], i % blocks); });
}

/// Does the same as a pass.
template <class Task>
void for_each_block(WorkStealer& stealer, const MTiles& m_tiles, int blocks, const Task& task) {
  steal_blocks(stealer, m_tiles, blocks, task);
#pragma omp barrier
}

/// sum += score * values
inline void add_scaled(BlockRow& sum, float score, const BlockRow& values) {
#pragma omp simd
  for (int i = 0; i < kBlockRows; ++i) sum[i] += score * values[i];
}

/// Rounds a block of outputs into a row of the call's y, whose elements are of `y_type`.
void write_y(const ExpertCall& call, DType y_type, const Layout& layout, int row, int block,
             const BlockRow& values);

/// This last pass multiplies, and writes each pair's own row of y. It leaves its barrier to the
/// region.
void multiply_into_y(WorkStealer& stealer, const ExpertCall& call, DType y_type,
                     const MTiles& m_tiles, const GroupedGemm& gemm);

}  // namespace switchglu::cpu
