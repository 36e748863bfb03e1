#pragma once

// Integer arithmetic and type lists, for host and device code.

#include <cstddef>
#include <cstdint>
#include <type_traits>

// Marks the small functions that CPU and GPU kernels share. They are always inlined, so that a copy
// compiled for a wide instruction set can never be the one that the linker keeps.
#ifdef __CUDACC__
#define SWITCHGLU_INLINE __host__ __device__ __forceinline__
#else
#define SWITCHGLU_INLINE [[gnu::always_inline]] inline
#endif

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

template <class... Types>
struct TypeList {
  static constexpr std::size_t kSize = sizeof...(Types);
};

/// Calls `visitor(T{})` for the list's type number `index`.
template <class First, class... Rest, class Visitor>
constexpr decltype(auto) visit_type(TypeList<First, Rest...> /*list*/, std::size_t index,
                                    const Visitor& visitor) {
  if constexpr (sizeof...(Rest) > 0) {
    if (index > 0) return visit_type(TypeList<Rest...>{}, index - 1, visitor);
  }
  return visitor(First{});
}

}  // namespace switchglu
