#pragma once

// What becomes of a strip's sums. A lane holds a couple of neighbouring rows for one pair.

#include <cstdint>

#include "cuda/hidden.cuh"
#include "formats/activate.h"

namespace switchglu::cuda {

__device__ inline float2 activate(const Activation& activation, float2 gate, float2 up) {
  const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
  const GateForm<float> form(activation);
  return {form(gate.x, up.x, sigmoid), form(gate.y, up.y, sigmoid)};
}

/// A matrix's global scale and two rows' learned biases.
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

  /// `sums` are too small by `gains`.
  __device__ float2 apply(float2 sums, float2 gains) const {
    return {fmaf(sums.x, scale * gains.x, bias.x), fmaf(sums.y, scale * gains.y, bias.y)};
  }
};

/// The caller's `y` has neither padding nor any alignment beyond its elements'.
template <class X>
__device__ void store(void* y, int columns, int row, int column, float2 values) {
  X* out = static_cast<X*>(y) + std::int64_t{row} * columns;
  if (column < columns) out[column] = from_float<X>(values.x);
  if (column + 1 < columns) out[column + 1] = from_float<X>(values.y);
}

}  // namespace switchglu::cuda
