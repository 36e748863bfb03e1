#pragma once

// The layer in float64, straight from the stored weights: what tests and benchmarks measure
// against.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/stored.h"

namespace switchglu::reference {

std::vector<double> dequantize_row(const StoredProjection& projection, std::int64_t expert,
                                   std::int64_t row);

/// W x + bias. An expert outside [0, E) gives zeros.
std::vector<double> linear(const StoredProjection& projection, std::int64_t expert,
                           std::span<const double> x);

/// One token's result: [H] with scores, or [k, H] if `scores` is empty.
std::vector<double> switch_glu(const StoredGlu& layer, std::span<const double> x,
                               std::span<const std::int64_t> experts,
                               std::span<const double> scores);

/// ‖actual − expected‖ / ‖expected‖, or 0 if they are equal. NaN if either holds one.
double relative_error(std::span<const double> actual, std::span<const double> expected);

/// The most that the numerical contract allows `relative_error` to be.
double error_bound(DType dtype);

}  // namespace switchglu::reference
