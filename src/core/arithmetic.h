#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/portability.h"

namespace switchglu {

template <class Int>
SWITCHGLU_INLINE constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
SWITCHGLU_INLINE constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

SWITCHGLU_INLINE bool is_aligned(const void* pointer, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace switchglu
