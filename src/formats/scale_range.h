#pragma once

// The GPU's prefill kernel and the CPU's AMX kernel dequantize weights to the activations' 16-bit
// type. Prefill first divides each row by a power of two that brings its largest group into that
// type's range, so a much smaller group of the same row becomes subnormal and loses digits. Packing
// measures the scales, and the planner keeps those kernels from weights that they would spoil.

#include "formats/stored.h"

namespace switchglu {

/// A group's *magnitude* is the larger of its scale and its offset over 2^bits.
struct ScaleRange {
  float largest = 0;  ///< of the magnitudes
  /// The greatest ratio between two magnitudes of one row. Groups that are negligible even for
  /// bfloat16, such as those of zeros, do not count.
  float spread = 1;

  /// An unquantized matrix has no groups, and so the default range.
  static ScaleRange of(const MatrixSpec& spec, const StoredMatrix& matrix);

  void include(const ScaleRange& other);

  /// Whether weights of `format` in this range lose more than a rounding as `dtype`.
  [[nodiscard]] bool exceeds(DType dtype, const Format& format) const;
};

}  // namespace switchglu
