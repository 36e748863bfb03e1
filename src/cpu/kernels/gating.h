#pragma once

// A gated activation by itself, or its backward pass.

#include <array>
#include <cstring>
#include <utility>

#include "backend/gating.h"
#include "cpu/kernels/activate.h"

namespace switchglu::cpu {

/// Lanes `kFirst`, `kFirst + 2` and so on of two vectors side by side.
template <int kFirst, class Lanes, std::size_t... kLane>
SWITCHGLU_INLINE Lanes every_other(Lanes a, Lanes b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + 2 * kLane)...);
}

/// Half number `kHalf` of two vectors' lanes in turn.
template <int kHalf, class Lanes, std::size_t... kLane>
SWITCHGLU_INLINE Lanes in_turn(Lanes a, Lanes b, std::index_sequence<kLane...> /*lanes*/) {
  constexpr std::size_t kLanes = sizeof...(kLane);
  return __builtin_shufflevector(a, b, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
}

template <class Simd, class X, bool kInterleaved, bool kBackward>
void gate_stretch(const Gating& gating, std::int64_t row, std::int64_t column, int count) {
  constexpr int kLanes = Simd::kLanes;
  constexpr std::make_index_sequence<kLanes> kAll;
  const GateForm<Floats<Simd>> form(gating.activation);

  // One vector of y. Its two runs lie `apart` in `from`, and in `to` for the backward pass.
  const auto one = [&](const X* from, std::int64_t apart, const X* y_gradient, X* to) {
    const Floats<Simd> first = load_as_floats<Simd, X>(from);
    const Floats<Simd> second = load_as_floats<Simd, X>(from + apart);
    const Floats<Simd> gate = kInterleaved ? every_other<0>(first, second, kAll) : first;
    const Floats<Simd> up = kInterleaved ? every_other<1>(first, second, kAll) : second;
    if constexpr (kBackward) {
      auto by = form.derivatives(gate, up, Sigmoid<Simd>{});
      by.gate *= load_as_floats<Simd, X>(y_gradient);
      by.up *= load_as_floats<Simd, X>(y_gradient);
      store_as<Simd>(to, kInterleaved ? in_turn<0>(by.gate, by.up, kAll) : by.gate);
      store_as<Simd>(to + apart, kInterleaved ? in_turn<1>(by.gate, by.up, kAll) : by.up);
    } else {
      store_as<Simd>(to, form(gate, up, Sigmoid<Simd>{}));
    }
  };

  const auto [first, second] = gating.runs(row, column, kLanes);
  const std::int64_t apart = second - first;
  const std::int64_t y_first = row * gating.width + column;
  const X* from = static_cast<const X*>(gating.gate_up) + first;
  const X* y_gradient = kBackward ? static_cast<const X*>(gating.y_gradient) + y_first : nullptr;
  X* to = static_cast<X*>(gating.out) + (kBackward ? first : y_first);
  constexpr int kStride = kInterleaved ? 2 * kLanes : kLanes;
  for (; count >= kLanes; count -= kLanes) {
    one(from, apart, y_gradient, to);
    from += kStride;
    to += kBackward ? kStride : kLanes;
    if constexpr (kBackward) y_gradient += kLanes;
  }
  if (count == 0) return;

  // The rest goes through whole vectors, so that its bits are those of any other place.
  std::array<X, 2 * std::size_t{kLanes}> both{};
  std::array<X, kLanes> padded_gradient{};
  const std::size_t bytes = count * sizeof(X);
  const int padded_apart = kInterleaved ? count : kLanes;
  const std::int64_t rest_apart = kInterleaved ? count : apart;
  std::memcpy(both.data(), from, bytes);
  std::memcpy(&both[padded_apart], from + rest_apart, bytes);
  if constexpr (kBackward) std::memcpy(padded_gradient.data(), y_gradient, bytes);
  one(both.data(), kLanes, padded_gradient.data(), both.data());
  std::memcpy(to, both.data(), bytes);
  if constexpr (kBackward) std::memcpy(to + rest_apart, &both[padded_apart], bytes);
}

/// See `Kernels::gate`.
template <class Simd>
void gate(const Gating& gating, std::int64_t row, std::int64_t column, int count) {
  visit_float(gating.dtype, [&]<class X>(X) {
    const auto halves = gating.y_gradient == nullptr ? gate_stretch<Simd, X, false, false>
                                                     : gate_stretch<Simd, X, false, true>;
    const auto interleaved = gating.y_gradient == nullptr ? gate_stretch<Simd, X, true, false>
                                                          : gate_stretch<Simd, X, true, true>;
    (gating.interleaved ? interleaved : halves)(gating, row, column, count);
  });
}

}  // namespace switchglu::cpu
