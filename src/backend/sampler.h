#pragma once

// The one definition of how logits become a token: temperature, top-k, top-p and min-p, in that
// order.
//
// Nothing is sorted. A token's *depth* is how far its log-probability lies below the likeliest's,
// in fixed point, and each filter only lowers the greatest depth that is kept. Tokens of one depth
// stay or go together. Those that are left then race: each finishes at a random time that is
// shorter in proportion to its probability.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "backend/drawing.h"
#include "core/floats.h"
#include "core/random.h"

namespace switchglu {

using SamplerBins = std::array<std::uint32_t, 256>;

/// The `Team` is as `Selector` has it, with `max` of 64 bits, and besides:
///
///     add(bin, weight)   atomically
///     meet()             waits for all its lanes
template <class Team>
class Sampler {
 public:
  /// The lanes share `bins`.
  SWITCHGLU_INLINE Sampler(const Drawing& drawing, int row, SamplerBins& bins)
      : logits_(drawing.logits + std::int64_t{row} * drawing.vocabulary),
        vocabulary_(drawing.vocabulary),
        draw_(drawing.draws[row]),
        bins_(bins) {}

  SWITCHGLU_INLINE int run() {
    const int likeliest = best([](float logit, int /*token*/) { return logit; });
    top_ = logits_[likeliest];
    if (!std::isfinite(top_)) return Drawing::kNoToken;
    if (draw_.temperature < kColdest || draw_.top_k == 1) return likeliest;
    per_logit_ = 1 / draw_.temperature;

    if (draw_.top_k > 0) keep_first(draw_.top_k, [](float /*logit*/) { return 1U; });
    if (draw_.top_p < 1) keep_nucleus();
    if (draw_.min_p > 0) deepest_ = std::min(deepest_, depth_of(-logf(draw_.min_p)));
    return best([&](float logit, int token) {
      if (depth_of(nats(logit)) > deepest_) return -INFINITY;
      const float uniform = static_cast<float>(Random::mix(draw_.noise + token)) * 0x1p-64F;
      return -nats(logit) - logf(-log1pf(-std::min(uniform, 1 - 0x1p-24F)));
    });
  }

 private:
  static constexpr float kColdest = 1e-5F;
  static constexpr int kDigitBits = 8;
  static constexpr int kDepthBits = 3 * kDigitBits;
  /// A token that is e to this power less likely than the likeliest is never drawn.
  static constexpr float kMostNats = 32;
  static_assert(SamplerBins().size() == 1 << kDigitBits);

  [[nodiscard]] SWITCHGLU_INLINE float nats(float logit) const {
    return (top_ - logit) * per_logit_;
  }
  SWITCHGLU_INLINE static std::uint32_t depth_of(float nats) {
    return static_cast<std::uint32_t>(fminf(nats, kMostNats) * ((1 << kDepthBits) / kMostNats));
  }

  /// Calls `visit(logit, token)` for this lane's tokens, with several loads in flight.
  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    constexpr int kLoads = Team::kLanes == 1 ? 1 : 16;
    for (int first = Team::lane(); first < vocabulary_; first += kLoads * Team::kLanes) {
      std::array<float, kLoads> logits;
      for (int i = 0; i < kLoads; ++i) {
        logits[i] = logits_[std::min(first + i * Team::kLanes, vocabulary_ - 1)];
      }
      for (int i = 0; i < kLoads; ++i) {
        if (const int token = first + i * Team::kLanes; token < vocabulary_)
          visit(logits[i], token);
      }
    }
  }

  /// The first token with the highest `score(logit, token)`.
  template <class Score>
  [[nodiscard]] SWITCHGLU_INLINE int best(const Score& score) const {
    std::uint64_t highest = 0;
    for_each([&](float logit, int token) {
      highest = std::max(highest, std::uint64_t{ordered_key(score(logit, token))} << 32 |
                                      ~static_cast<std::uint32_t>(token));
    });
    return static_cast<int>(~static_cast<std::uint32_t>(Team::max(highest)));
  }

  SWITCHGLU_INLINE void keep_nucleus() {
    constexpr float kWhole = 0x1p31F;
    float total = 0;
    for_each([&](float logit, int /*token*/) {
      if (depth_of(nats(logit)) <= deepest_) total += expf(-nats(logit));
    });
    const float gain = kWhole / Team::sum(total);
    keep_first(std::max(static_cast<std::uint32_t>(draw_.top_p * kWhole), 1U), [&](float logit) {
      return static_cast<std::uint32_t>(rintf(gain * expf(-nats(logit))));
    });
  }

  /// Finds, a digit at a time, the least depth down to which the weights add up to `wanted`. They
  /// are integers, so the order of the additions changes nothing.
  template <class Weight>
  SWITCHGLU_INLINE void keep_first(std::uint32_t wanted, const Weight& weight) {
    constexpr int kBins = 1 << kDigitBits;
    std::uint32_t digits = 0;
    for (int shift = kDepthBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int bin = Team::lane(); bin < kBins; bin += Team::kLanes) bins_[bin] = 0;
      Team::meet();
      for_each([&](float logit, int /*token*/) {
        const std::uint32_t depth = depth_of(nats(logit));
        if (depth <= deepest_ && depth >> shift >> kDigitBits == digits) {
          Team::add(bins_[(depth >> shift) % kBins], weight(logit));
        }
      });
      Team::meet();
      int bin = 0;
      while (bin < kBins - 1 && bins_[bin] < wanted) wanted -= bins_[bin++];
      digits = digits * kBins + bin;
      Team::meet();
    }
    deepest_ = std::min(deepest_, digits);
  }

  const float* logits_;
  int vocabulary_;
  Draw draw_;
  SamplerBins& bins_;
  float top_ = 0;
  float per_logit_ = 1;
  std::uint32_t deepest_ = (1U << kDepthBits) - 1;
};

}  // namespace switchglu
