#pragma once

// What becomes of a strip's sums. A lane holds a couple of neighbouring rows for one pair.

#include <cstdint>

#include "cuda/hidden.cuh"
#include "cuda/product.h"

namespace switchglu::cuda {

/// A matrix's global scale and two rows' learned biases. Kernels load them before their main loop,
/// which hides the latency.
struct RowTerms {
  float scale = 1;
  float2 bias = {};

  RowTerms() = default;
  __device__ RowTerms(const Matrix& matrix, const Layout& layout, int expert, int row) {
    if (expert == Routing::kNoExpert) return;
    if (matrix.global_scales != nullptr) scale = matrix.global_scales[expert];
    if (matrix.biases != nullptr) {
      bias = *reinterpret_cast<const float2*>(matrix.biases + expert * layout.padded_rows() + row);
    }
  }

  /// `exponent` is that of the input row.
  __device__ float2 apply(float even, float odd, int exponent) const {
    const float factor = scale * exp2_of(exponent);
    return {fmaf(even, factor, bias.x), fmaf(odd, factor, bias.y)};
  }
};

__device__ inline std::int64_t couple_at(const Layout& layout, int pair, int row) {
  return std::int64_t{pair} * (layout.strips * kStripRows / 2) + (row >> 1);
}

__device__ inline void keep(const Product& product, int pair, int row, float2 values) {
  reinterpret_cast<float2*>(product.floats)[couple_at(product.layout, pair, row)] = values;
}

/// The caller's `y` has neither padding nor any alignment beyond its elements'.
template <class X>
__device__ void store(void* y, int rows, int y_row, int row, float2 values) {
  X* out = static_cast<X*>(y) + std::int64_t{y_row} * rows;
  if (row < rows) out[row] = from_float<X>(values.x);
  if (row + 1 < rows) out[row + 1] = from_float<X>(values.y);
}

}  // namespace switchglu::cuda
