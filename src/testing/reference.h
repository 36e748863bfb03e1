#pragma once

// The layer in float64, straight from the stored weights: what tests and benchmarks measure
// against.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/stored_layer.h"

namespace switchglu::reference {

/// One expert's matrix. The projection must outlive it.
class Matrix {
 public:
  Matrix(const StoredProjection& projection, std::int64_t expert);

  [[nodiscard]] const OwnedMatrix& stored() const { return stored_; }
  /// Returns the exact weights of a row, in the order of the inputs.
  [[nodiscard]] std::vector<double> row(std::int64_t index) const;
  /// Returns, for each of those, the largest magnitude that its group can hold. An unquantized row
  /// is one group, and that is its largest weight.
  [[nodiscard]] std::vector<double> row_magnitudes(std::int64_t index) const;
  /// Returns 0 if the matrix has no bias.
  [[nodiscard]] double bias(std::int64_t row) const;

 private:
  template <class Weight>
  [[nodiscard]] std::vector<double> map_row(std::int64_t index, const Weight& weight) const;

  const MatrixSpec& spec_;
  OwnedMatrix stored_;
  std::span<const std::int32_t> order_;
};

/// Returns W x + bias for each row of x. An expert outside [0, E) gives zeros.
std::vector<double> linear(const StoredProjection& projection, std::int64_t expert,
                           std::span<const double> x);

/// Returns the result for x [tokens, H] and `experts` [tokens, k]: [tokens, H] with scores, or
/// [tokens, k, H] if `scores` is empty.
std::vector<double> switch_glu(const StoredGlu& layer, std::span<const double> x,
                               std::span<const std::int64_t> experts,
                               std::span<const double> scores);

/// Returns how far each element of that result may be off in `dtype`, whatever the weights and
/// inputs. docs/numerics.md has the formula.
std::vector<double> worst_error(const StoredGlu& layer, std::span<const double> x,
                                std::span<const std::int64_t> experts,
                                std::span<const double> scores, DType dtype);

/// Returns ‖actual − expected‖ / ‖expected‖, or 0 if they are equal. The result is NaN if either
/// holds one.
double relative_error(std::span<const double> actual, std::span<const double> expected);

/// Returns the ε of `worst_error`. Where sums cancel no more than random ones do, it also bounds
/// `relative_error`.
double error_bound(DType dtype);

}  // namespace switchglu::reference
