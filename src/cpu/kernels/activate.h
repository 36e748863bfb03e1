#pragma once

#include <array>
#include <numbers>

#include "cpu/kernels.h"
#include "cpu/kernels/vector.h"
#include "formats/activate.h"

namespace switchglu::cpu {

/// e^x to about float32's last place, but no less than e^-87, and infinite above 2^127.5.
template <class Simd>
SWITCHGLU_INLINE Floats<Simd> exponential(Floats<Simd> x) {
  const Floats<Simd> lowest = broadcast<Simd>(-87);
  const Floats<Simd> highest = broadcast<Simd>(89);
  x = x < lowest ? lowest : x;
  x = x > highest ? highest : x;

  // x = n ln 2 + r. Adding kRounder leaves n, with the exponent's bias, in the last bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short enough for its product with n to be exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Floats<Simd> rounded = x * std::numbers::log2e_v<float> + kRounder;
  const Floats<Simd> n = rounded - kRounder;
  const Floats<Simd> r = x - n * kLn2High - n * kLn2Low;

  constexpr std::array kTaylor{1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F};
  Floats<Simd> series = broadcast<Simd>(1.F / 5040);
  for (const float term : kTaylor) series = Simd::fma(series, r, broadcast<Simd>(term));
  return series * from_bits<Simd>(reinterpret_cast<Words<Simd>>(rounded) << 23);
}

template <class Simd>
struct Sigmoid {
  SWITCHGLU_INLINE Floats<Simd> operator()(Floats<Simd> z) const {
    return 1.0F / (1.0F + exponential<Simd>(-z));
  }
};

/// See `Kernels::activate`.
template <class Simd>
void activate_rows(const Activation& activation, BlockRow* gate, const BlockRow* up, int count) {
  const GateForm<Floats<Simd>> form(activation);
  for (int token = 0; token < count; ++token) {
    for (int i = 0; i < kBlockRows; i += Simd::kLanes) {
      store<Simd>(&gate[token][i],
                  form(load<Simd>(&gate[token][i]), load<Simd>(&up[token][i]), Sigmoid<Simd>{}));
    }
  }
}

}  // namespace switchglu::cpu
