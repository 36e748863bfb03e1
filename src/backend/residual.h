#pragma once

// A model's *residual*: a float32 row for each token, to which every layer adds.

#include <cstdint>

#include "formats/dequantizer.h"

namespace switchglu {

/// A row is a multiple of the first, and at most the second.
inline constexpr int kResidualRun = GroupsToDequantize::kRun;
inline constexpr int kMaxResidual = 8192;

/// residual[i] = scale * table[ids[i]]
struct Embedding {
  GroupsToDequantize table;  ///< only its format and its matrix, on the device
  int columns = 0;
  float scale = 1;
  int tokens = 0;
  const int* ids = nullptr;  ///< in range
  float* residual = nullptr;
  void* stream = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int row_runs() const { return columns / kResidualRun; }

  /// Run number `run` of the residual.
  template <class Codec>
  SWITCHGLU_INLINE void write(int run) const {
    const auto values =
        table.values<Codec>(std::int64_t{ids[run / row_runs()]} * row_runs() + run % row_runs());
    for (int i = 0; i < kResidualRun; ++i) residual[run * kResidualRun + i] = scale * values[i];
  }
};

/// residual += term_scale * term, and then y = weights * residual / its root mean square. All
/// arrays are aligned to a run.
struct Norm {
  int count = 0;              ///< of y's rows
  const int* rows = nullptr;  ///< those of the residual and the term; null for 0, 1, 2, ...
  int columns = 0;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;  ///< of the term and y
  const void* term = nullptr;     ///< or null
  float term_scale = 1;
  const float* weights = nullptr;
  float epsilon = 0;
  void* y = nullptr;
  void* stream = nullptr;

  /// Where the input for a row of y starts.
  [[nodiscard]] SWITCHGLU_INLINE int first_of(int row) const {
    return (rows == nullptr ? row : rows[row]) * columns;
  }
};

}  // namespace switchglu
