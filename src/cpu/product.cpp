#include "cpu/product.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace switchglu::cpu {
namespace {

constexpr int kLineFloats = kCacheLine / sizeof(float);

/// An odd number of cache lines, so that a column of several rows spreads over the cache's sets.
std::int64_t row_stride(const Layout& layout) {
  const std::int64_t floats = layout.columns + ceil_div(layout.columns, layout.span_columns);
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

}  // namespace

StagedRows::StagedRows(Arena& arena, const MatrixSpec& spec, int rows)
    : stride_(row_stride(Layout(spec))), data_(arena.take<float>(rows * stride_)) {}

Product::Product(const PackedMatrix& matrix, const Kernels& kernels, const StagedRows& inputs,
                 RowOf row_of, int top_k)
    : matrix_(matrix),
      layout_(matrix.spec),
      kernels_(kernels.codecs[matrix.spec.format.codec]),
      inputs_(inputs),
      row_of_(row_of),
      top_k_(top_k) {}

void Product::stage(const void* x, DType dtype, int from, int row) const {
  const std::size_t row_bytes = layout_.columns * size_of(dtype);
  kernels_.stage(layout_, static_cast<const std::byte*>(x) + from * row_bytes, dtype, 0,
                 layout_.columns, inputs_[row]);
}

void Product::stage(const BlockRow& values, int block, int row) const {
  const int first = block * kBlockRows;
  const int count = std::min(kBlockRows, layout_.columns - first);
  kernels_.stage(layout_, values.data(), DType::kFloat32, first, count, inputs_[row]);
}

void Product::prefetch_inputs(const Batch& batch) const {
  constexpr int kMostTokens = 4;
  if (batch.count > kMostTokens) return;
  const float* end = inputs_[batch.first + batch.count];
  for (const float* line = inputs_[batch.first]; line < end; line += kLineFloats) {
    __builtin_prefetch(line, 0, 2);
  }
}

void Product::multiply(const Batch& batch, int block, BlockRow* outputs,
                       const std::byte* next) const {
  multiply_tiles(batch, block * kBlockTiles, kBlockTiles, outputs, next);
}

void Product::multiply_tiles(const Batch& batch, int first, int count, BlockRow* outputs,
                             const std::byte* next) const {
  std::array<const float*, kMaxBatch> rows;
  for (int i = 0; i < batch.count; ++i) {
    switch (row_of_) {
      case RowOf::kToken: rows[i] = inputs_[batch.pairs[i] / top_k_]; break;
      case RowOf::kPair: rows[i] = inputs_[batch.pairs[i]]; break;
      case RowOf::kSortedPair: rows[i] = inputs_[batch.first + i]; break;
    }
  }
  const std::byte* expert = address(batch.expert, 0);
  const Block weights{
      .spec = matrix_.spec,
      .layout = layout_,
      .expert = expert,
      .first_tile = first,
      .last_tile = std::min(first + count, layout_.tiles) - 1,
      .next = next != nullptr ? next : expert + (first + count) * layout_.tile_bytes};
  kernels_.multiply(weights, rows.data(), batch.count, outputs);
}

}  // namespace switchglu::cpu
