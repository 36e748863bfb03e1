#pragma once

// Checks of the weights' values, on whichever device holds them.
//
// The GPU's prefill kernel and the CPU's AMX kernel dequantize weights to the activations' 16-bit
// type. Prefill first divides each row by a power of two that brings its largest group into that
// type's range, so a much smaller group of the same row becomes subnormal and loses digits. Packing
// measures the scales, and the planner keeps those kernels from weights that they would spoil.

#include <string_view>

#include "formats/stored_layer.h"

namespace switchglu {

/// Refuses a NaN or an infinity among the tensor's bytes, read as elements of the floating-point
/// type `dtype` at any alignment. It runs at the speed of memory. A refusal counts from `first`.
void check_finite(std::string_view name, const TensorView& tensor, DType dtype,
                  std::size_t first = 0);

/// Refuses the scales `name` where a kernel would overflow float32. Kernels add a magic-number bias
/// of up to 256 to an integer code before they scale it, and take that away afterwards.
void check_no_overflow(std::string_view name, const MatrixSpec& spec, const OwnedMatrix& matrix);

/// Returns a copy of the matrix in host memory, or the matrix itself if it is there.
OwnedMatrix to_host(const MatrixSpec& spec, const OwnedMatrix& matrix);

/// A group's *magnitude* is the larger of its scale and its offset over 2^bits.
struct ScaleRange {
  float largest = 0;  ///< of the magnitudes
  /// The greatest ratio between two magnitudes of one row. Groups that are negligible even for
  /// bfloat16, such as those of zeros, do not count.
  float spread = 1;
  /// The same among the rows that prefill has to divide, to bring their scales into float16.
  float divided_spread = 1;

  /// An unquantized matrix has no groups, and so the default range.
  static ScaleRange of(const MatrixSpec& spec, const OwnedMatrix& matrix);

  void include(const ScaleRange& other);

  /// Returns whether weights of `format` in this range lose more than a rounding as `dtype`. That
  /// is a 16-bit type, or E4M3 for `act_bits=8`.
  [[nodiscard]] bool exceeds(DType dtype, const Format& format) const;
};

}  // namespace switchglu
