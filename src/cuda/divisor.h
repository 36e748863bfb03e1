#pragma once

#include <cstdint>

#include "core/common.h"

namespace switchglu::cuda {

/// Divides numbers below `kLimit` by multiplying, like CUTLASS's `FastDivmod`.
struct Divisor {
  static constexpr int kLimit = 1 << 15;

  Divisor() = default;
  explicit Divisor(int divisor)
      : value(divisor), multiplier(ceil_div(1U << 31, static_cast<unsigned>(divisor))) {}

  [[nodiscard]] SWITCHGLU_INLINE int quotient(int number) const {
    const unsigned doubled = 2U * number;
    return static_cast<int>(std::uint64_t{doubled} * multiplier >> 32);
  }
  [[nodiscard]] SWITCHGLU_INLINE int remainder(int number) const {
    return number - quotient(number) * value;
  }

  int value = 1;
  unsigned multiplier = 1U << 31;
};

}  // namespace switchglu::cuda
