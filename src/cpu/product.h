#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/backend.h"
#include "core/arena.h"
#include "cpu/batches.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

/// A batch's outputs from one block.
using BatchRows = std::array<BlockRow, kMaxBatch>;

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
class Product {
 public:
  Product(const PackedMatrix& matrix, const Kernels& kernels, const StagedRows& inputs,
          RowOf row_of, int top_k);

  [[nodiscard]] const MatrixSpec& spec() const { return matrix_.spec; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// Stages row `from` of the caller's x.
  void stage(const void* x, DType dtype, int from, int row) const;
  /// Stages, as part of a row, a block of the previous product's outputs.
  void stage(const BlockRow& values, int block, int row) const;

  [[nodiscard]] const std::byte* address(int expert, int block) const {
    return matrix_.data + expert * layout_.expert_bytes + block * layout_.tile_bytes * kBlockTiles;
  }

  /// For sorted rows, which other threads have just staged. A large batch has time to wait for
  /// them.
  void prefetch_inputs(const Batch& batch) const;

  /// Prefetches the start of the block at `next`, or else of the one that follows in memory.
  void multiply(const Batch& batch, int block, BlockRow* outputs,
                const std::byte* next = nullptr) const;
  /// For only `count` tiles from `first`, which takes as long as a block but reads less.
  void multiply_tiles(const Batch& batch, int first, int count, BlockRow* outputs,
                      const std::byte* next = nullptr) const;

 private:
  const PackedMatrix& matrix_;
  Layout layout_;
  CodecKernels kernels_;
  StagedRows inputs_;
  RowOf row_of_;
  int top_k_;
};

}  // namespace switchglu::cpu
