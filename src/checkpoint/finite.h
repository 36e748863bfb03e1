#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "switchglu/tensor.h"

namespace switchglu {

/// Refuses a NaN or an infinity among the tensor's bytes, read as elements of the floating-point
/// type `dtype` at any alignment. Runs at the speed of memory. A refusal counts from `first`.
void check_finite(std::string_view name, const TensorView& tensor, DType dtype,
                  std::size_t first = 0);

/// Whether any of `count` floats is 2^113 or more in magnitude. It is as quick.
bool has_huge(const void* values, DType dtype, std::int64_t count);

}  // namespace switchglu
