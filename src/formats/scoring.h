#pragma once

// The routers' scoring functions. Experts are ranked by them, so they use only operations that IEEE
// 754 defines to the bit, and leave no inexact product for a compiler to fuse with a sum: every
// device gets the same bits. Each is within a few units in the last place.

#include <cmath>
#include <numbers>

#include "core/floats.h"
#include "switchglu/routing_rule.h"

namespace switchglu {

/// Refuses a rule that cannot choose from so many experts, or with a bias.
void check_rule(const RoutingRule& rule, std::int64_t experts, bool has_bias);

namespace scoring {

/// e^x, for x that is not above 0. Results that would be subnormal are 0.
SWITCHGLU_INLINE float exp(float x) {
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  constexpr auto kLn2Rest = static_cast<float>(std::numbers::ln2 - kLn2);
  constexpr float kLeast = -87;
  const float power = rintf((x > kLeast ? x : kLeast) * std::numbers::log2e_v<float>);
  const float rest = fmaf(power, -kLn2Rest, fmaf(power, -kLn2, x));
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fmaf(series, rest, term);
  }
  const float result = series * float_from_bits((127 + static_cast<int>(power)) << 23);
  return x <= kLeast ? 0 : result;
}

SWITCHGLU_INLINE float sigmoid(float x) {
  const float small = exp(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

/// log(1 + e^x) is max(x, 0) + 2 atanh(s), where s = e^-|x| / (2 + e^-|x|) is at most 1/3.
SWITCHGLU_INLINE float softplus(float x) {
  const float small = exp(-fabsf(x));
  const float s = small / (2 + small);
  float series = 1.0F / 13;
  for (const float term : {1.0F / 11, 1.0F / 9, 1.0F / 7, 0.2F, 1.0F / 3, 1.0F}) {
    series = fmaf(series, s * s, term);
  }
  return fmaf(2 * s, series, x > 0 ? x : 0);
}

}  // namespace scoring
}  // namespace switchglu
