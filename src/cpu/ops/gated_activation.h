#pragma once

// The gated activations in SIMD: as a GEMM's epilogue, and as an operator with a backward pass.

#include <array>
#include <cstring>
#include <numbers>
#include <utility>

#include "cpu/isa/vector.h"
#include "cpu/kernels.h"
#include "ops/activation.h"

namespace switchglu::cpu {

/// Returns e^x to about float32's last place, but no less than e^-87, and infinite above 2^127.5.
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

/// Returns lanes `kFirst`, `kFirst + 2` and so on of two vectors side by side.
template <int kFirst, class Lanes, std::size_t... kLane>
SWITCHGLU_INLINE Lanes every_other(Lanes a, Lanes b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + 2 * kLane)...);
}

/// Returns half number `kHalf` of two vectors' lanes in turn.
template <int kHalf, class Lanes, std::size_t... kLane>
SWITCHGLU_INLINE Lanes in_turn(Lanes a, Lanes b, std::index_sequence<kLane...> /*lanes*/) {
  constexpr std::size_t kLanes = sizeof...(kLane);
  return __builtin_shufflevector(a, b, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
}

template <class Simd, class X, bool kInterleaved, bool kBackward>
void activate_run(const GatedActivation& op, std::int64_t row, std::int64_t column, int count) {
  constexpr int kLanes = Simd::kLanes;
  constexpr std::make_index_sequence<kLanes> kAll;
  const GateForm<Floats<Simd>> form(op.activation);

  // This computes one vector of y. Its two runs lie `distance` apart in `from`, and in `to` for the
  // backward pass.
  const auto one = [&](const X* from, std::int64_t distance, const X* y_gradient, X* to) {
    const Floats<Simd> first = load_as_floats<Simd, X>(from);
    const Floats<Simd> second = load_as_floats<Simd, X>(from + distance);
    const Floats<Simd> gate = kInterleaved ? every_other<0>(first, second, kAll) : first;
    const Floats<Simd> up = kInterleaved ? every_other<1>(first, second, kAll) : second;
    if constexpr (kBackward) {
      auto by = form.derivatives(gate, up, Sigmoid<Simd>{});
      by.gate *= load_as_floats<Simd, X>(y_gradient);
      by.up *= load_as_floats<Simd, X>(y_gradient);
      store_as<Simd>(to, kInterleaved ? in_turn<0>(by.gate, by.up, kAll) : by.gate);
      store_as<Simd>(to + distance, kInterleaved ? in_turn<1>(by.gate, by.up, kAll) : by.up);
    } else {
      store_as<Simd>(to, form(gate, up, Sigmoid<Simd>{}));
    }
  };

  const auto [first, second] = op.input_offsets(row, column, kLanes);
  const std::int64_t distance = second - first;
  const std::int64_t y_first = row * op.columns + column;
  const X* from = static_cast<const X*>(op.gate_up) + first;
  const X* y_gradient = kBackward ? static_cast<const X*>(op.y_gradient) + y_first : nullptr;
  X* to = static_cast<X*>(op.out) + (kBackward ? first : y_first);
  constexpr int kStride = kInterleaved ? 2 * kLanes : kLanes;
  for (; count >= kLanes; count -= kLanes) {
    one(from, distance, y_gradient, to);
    from += kStride;
    to += kBackward ? kStride : kLanes;
    if constexpr (kBackward) y_gradient += kLanes;
  }
  if (count == 0) return;

  // The rest goes through whole vectors, so that its bits are those of any other place.
  std::array<X, 2 * std::size_t{kLanes}> both{};
  std::array<X, kLanes> padded_gradient{};
  const std::size_t bytes = count * sizeof(X);
  const int padded_distance = kInterleaved ? count : kLanes;
  const std::int64_t rest_distance = kInterleaved ? count : distance;
  std::memcpy(both.data(), from, bytes);
  std::memcpy(&both[padded_distance], from + rest_distance, bytes);
  if constexpr (kBackward) std::memcpy(padded_gradient.data(), y_gradient, bytes);
  one(both.data(), kLanes, padded_gradient.data(), both.data());
  std::memcpy(to, both.data(), bytes);
  if constexpr (kBackward) std::memcpy(to + rest_distance, &both[padded_distance], bytes);
}

/// See `Kernels::gated_activation`.
template <class Simd>
void gated_activation(const GatedActivation& op, std::int64_t row, std::int64_t column, int count) {
  visit_float(op.dtype, [&]<class X>(X) {
    const auto halves = op.y_gradient == nullptr ? activate_run<Simd, X, false, false>
                                                 : activate_run<Simd, X, false, true>;
    const auto interleaved = op.y_gradient == nullptr ? activate_run<Simd, X, true, false>
                                                      : activate_run<Simd, X, true, true>;
    (op.interleaved ? interleaved : halves)(op, row, column, count);
  });
}

}  // namespace switchglu::cpu
