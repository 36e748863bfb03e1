#pragma once

#include <cstddef>
#include <string_view>

#include "switchglu/tensor.h"

namespace switchglu {

/// Refuses a NaN or an infinity among the tensor's bytes, read as elements of the floating-point
/// type `dtype` at any alignment. Runs at the speed of memory. A refusal counts from `first`.
void check_finite(std::string_view name, const TensorView& tensor, DType dtype,
                  std::size_t first = 0);

}  // namespace switchglu
