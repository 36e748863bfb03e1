#pragma once

// The operators on a model's residual stream: a float32 row for each token, to which every layer
// adds.

#include <cstdint>

#include "formats/quantizer.h"

namespace switchglu {

/// The hidden size is a multiple of the first, and at most the second.
inline constexpr int kHiddenVector = Dequantize::kVector;
inline constexpr int kMaxHiddenSize = 8192;

/// residual[i] = scale * table[ids[i]]
struct Embedding {
  Dequantize table;  ///< only its format and its matrix are used
  int columns = 0;
  float scale = 1;
  int tokens = 0;
  const int* ids = nullptr;  ///< all in range
  float* residual = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int row_vectors() const { return columns / kHiddenVector; }

  /// Writes vector number `index` of the residual.
  template <class Codec>
  SWITCHGLU_INLINE void write(int index) const {
    const auto values = table.values<Codec>(
        std::int64_t{ids[index / row_vectors()]} * row_vectors() + index % row_vectors());
    for (int i = 0; i < kHiddenVector; ++i) residual[index * kHiddenVector + i] = scale * values[i];
  }
};

/// Fused add and RMSNorm: residual += x_scale * x, and then y = weights * residual / rms(residual).
/// All arrays are aligned to a vector.
struct AddRmsNorm {
  int count = 0;              ///< of y's rows
  const int* rows = nullptr;  ///< the input row for each of them, or null for 0, 1, 2, ...
  int columns = 0;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;  ///< of x and y
  const void* x = nullptr;        ///< null where there is nothing to add
  float x_scale = 1;
  const float* weights = nullptr;
  float epsilon = 0;
  void* y = nullptr;

  /// Returns where the inputs for a row of y start.
  [[nodiscard]] SWITCHGLU_INLINE int input_offset(int row) const {
    return (rows == nullptr ? row : rows[row]) * columns;
  }
};

}  // namespace switchglu
