#pragma once

// Checks of the weights' values, on whichever device holds them.
//
// The GPU's prefill kernel and the CPU's AMX kernel dequantize weights to the activations' 16-bit
// type. Prefill first divides each row by a power of two that brings its largest group into that
// type's range, so a much smaller group of the same row becomes subnormal and loses digits. Packing
// measures the scales, and the planner keeps those kernels from weights that they would spoil.

#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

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

  /// Returns whether weights of `format` in this range lose more than a rounding as `dtype`. That
  /// is a 16-bit type, or E4M3 for `act_bits=8`.
  [[nodiscard]] bool exceeds(DType dtype, const Format& format) const;
};

/// Looks at many matrices without waiting for any, since a round trip to a GPU takes longer than
/// packing a matrix. Several threads may add to it at once.
class Screening {
 public:
  struct Findings {
    float is_suspect = 0;  ///< 1 if one of the checks above might refuse a matrix
    ScaleRange range;
  };

  void check_finite(const TensorView& tensor, DType dtype);
  void check_no_overflow(const MatrixSpec& spec, const OwnedMatrix& matrix);
  /// Adds the matrix's scales to the range. An unquantized matrix has none.
  void measure(const MatrixSpec& spec, const OwnedMatrix& matrix);

  /// Waits for all that has been added.
  [[nodiscard]] Findings findings() const;

 private:
  Findings* findings_on(Device device);
  void find_bits(const TensorView& tensor, DType dtype, std::uint32_t mask);

  std::mutex mutex_;
  std::vector<std::pair<Device, std::shared_ptr<Findings>>> findings_;
};

}  // namespace switchglu
