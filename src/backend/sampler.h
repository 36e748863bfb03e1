#pragma once

// The one definition of how logits become a token: temperature, top-k, top-p and min-p, in that
// order.
//
// Nothing is sorted. A token's *depth* is how far its log-probability lies below the likeliest's,
// in fixed point, and each filter only lowers the greatest depth that is kept. Tokens of one depth
// stay or go together. Those that are left then race: each finishes at a random time that is
// shorter in proportion to its probability.
//
// The vocabulary is dealt into *bundles*. Once a bundle's likeliest token is too deep, no pass
// reads it again, so most passes read only a few.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "backend/drawing.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/random.h"

namespace switchglu {

struct SamplerScratch {
  std::array<std::uint32_t, 256> bins;
  std::array<float, 1024> bundle_tops;
};

/// The `Team` is as `Selector` has it, with a `max` of 64 bits at which its lanes meet, and
/// besides:
///
///     add(bin, weight)   atomically
///     meet()             waits for all its lanes
template <class Team>
class Sampler {
 public:
  /// The lanes share `scratch`.
  SWITCHGLU_INLINE Sampler(const Drawing& drawing, int row, SamplerScratch& scratch)
      : logits_(drawing.logits + std::int64_t{row} * drawing.vocabulary),
        vocabulary_(drawing.vocabulary),
        draw_(drawing.draws[row]),
        scratch_(scratch) {}

  SWITCHGLU_INLINE int run() {
    const int likeliest = survey();
    top_ = logits_[likeliest];
    if (!std::isfinite(top_)) return Drawing::kNoToken;
    if (draw_.temperature < kColdest || draw_.top_k == 1) return likeliest;
    per_logit_ = 1 / draw_.temperature;

    if (draw_.top_k > 0) {
      // The k likeliest tokens are no deeper than the tops of the k best bundles.
      const auto one = [](float /*logit*/) { return 1U; };
      keep_first<true>(draw_.top_k, one);
      keep_first<false>(draw_.top_k, one);
    }
    if (draw_.top_p < 1) keep_nucleus();
    if (draw_.min_p > 0) deepest_ = std::min(deepest_, depth_of(-logf(draw_.min_p)));
    return race();
  }

 private:
  static constexpr float kColdest = 1e-5F;
  static constexpr int kDigitBits = 8;
  static constexpr int kDepthBits = 3 * kDigitBits;
  /// A token that is e to this power less likely than the likeliest is never drawn.
  static constexpr float kMostNats = 32;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kBundles = SamplerScratch().bundle_tops.size();
  static_assert(SamplerScratch().bins.size() == kBins);

  /// The first token with the highest score.
  struct Leader {
    float score = -INFINITY;
    int token = 0;

    /// A lane meets its tokens in order, and NaN beats all.
    SWITCHGLU_INLINE void meet(float other_score, int other_token) {
      if (other_score > score || std::isnan(other_score)) *this = {other_score, other_token};
    }
    [[nodiscard]] SWITCHGLU_INLINE int of_team() const {
      const std::uint64_t key =
          std::uint64_t{ordered_key(score)} << 32 | ~static_cast<std::uint32_t>(token);
      return static_cast<int>(~static_cast<std::uint32_t>(Team::max(key)));
    }
  };

  [[nodiscard]] SWITCHGLU_INLINE float nats(float logit) const {
    return (top_ - logit) * per_logit_;
  }
  SWITCHGLU_INLINE static std::uint32_t depth_of(float nats) {
    return static_cast<std::uint32_t>(fminf(nats, kMostNats) * ((1 << kDepthBits) / kMostNats));
  }

  [[nodiscard]] SWITCHGLU_INLINE bool is_kept(float logit) const {
    return depth_of(nats(logit)) <= deepest_;
  }

  /// Calls `visit(logit, token)`. One thread reads runs, and many read side by side, with several
  /// loads in flight.
  template <class Visit>
  SWITCHGLU_INLINE void for_each_in(int bundle, const Visit& visit) const {
    if constexpr (Team::kLanes == 1) {
      const int length = ceil_div(vocabulary_, kBundles);
      for (int token = bundle * length; token < std::min((bundle + 1) * length, vocabulary_);
           ++token) {
        visit(logits_[token], token);
      }
    } else {
      constexpr int kLoads = 30;
      for (int first = bundle; first < vocabulary_; first += kLoads * kBundles) {
        [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
          const float* from = logits_ + first;
          const std::array logits{(kAt * kBundles < vocabulary_ - first
                                       ? from[std::ptrdiff_t{kAt} * kBundles]
                                       : -INFINITY)...};
          (visit(logits[kAt], first + kAt * kBundles), ...);
        }(std::make_integer_sequence<int, kLoads>());
      }
    }
  }

  /// Likewise for this lane's tokens that are still kept, or only for their bundles' tops.
  template <bool kOnlyTops = false, class Visit>
  SWITCHGLU_INLINE void for_each_kept(const Visit& visit) const {
    for (int bundle = Team::lane(); bundle < kBundles; bundle += Team::kLanes) {
      const float top = scratch_.bundle_tops[bundle];
      if (!is_kept(top)) continue;
      if constexpr (kOnlyTops) {
        visit(top, 0);
      } else {
        for_each_in(bundle, [&](float logit, int token) {
          if (is_kept(logit)) visit(logit, token);
        });
      }
    }
  }

  /// Finds the bundles' tops, and returns the likeliest token.
  SWITCHGLU_INLINE int survey() {
    Leader mine;
    for (int bundle = Team::lane(); bundle < kBundles; bundle += Team::kLanes) {
      Leader leader;
      for_each_in(bundle, [&](float logit, int token) { leader.meet(logit, token); });
      scratch_.bundle_tops[bundle] = leader.score;
      mine.meet(leader.score, leader.token);
    }
    return mine.of_team();
  }

  SWITCHGLU_INLINE void keep_nucleus() {
    constexpr float kWhole = 0x1p31F;
    float total = 0;
    for_each_kept([&](float logit, int /*token*/) { total += expf(-nats(logit)); });
    const float gain = kWhole / Team::sum(total);
    keep_first<false>(
        std::max(static_cast<std::uint32_t>(draw_.top_p * kWhole), 1U),
        [&](float logit) { return static_cast<std::uint32_t>(rintf(gain * expf(-nats(logit)))); });
  }

  /// Finds, a digit at a time, the least depth down to which the weights add up to `wanted`. They
  /// are integers, so the order of the additions changes nothing.
  template <bool kOnlyTops, class Weight>
  SWITCHGLU_INLINE void keep_first(std::uint32_t wanted, const Weight& weight) {
    auto& bins = scratch_.bins;
    std::uint32_t digits = 0;
    for (int shift = kDepthBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int bin = Team::lane(); bin < kBins; bin += Team::kLanes) bins[bin] = 0;
      Team::meet();
      for_each_kept<kOnlyTops>([&](float logit, int /*token*/) {
        const std::uint32_t depth = depth_of(nats(logit)) >> shift;
        if (depth / kBins == digits) Team::add(bins[depth % kBins], weight(logit));
      });
      Team::meet();
      // Each lane sums the bins before its own, and the last with too little in them wins.
      std::uint64_t last = 0;
      std::uint32_t before = 0;
      for (int bin = Team::lane(), summed = 0; bin < kBins; bin += Team::kLanes) {
        for (; summed < bin; ++summed) before += bins[summed];
        if (before < wanted) last = static_cast<std::uint64_t>(bin) << 32 | before;
      }
      last = Team::max(last);
      const auto bin = static_cast<std::uint32_t>(last >> 32);
      wanted -= static_cast<std::uint32_t>(last);
      digits = digits * kBins + bin;
      deepest_ = std::min(deepest_, ((digits + 1) << shift) - 1);
    }
  }

  [[nodiscard]] SWITCHGLU_INLINE int race() const {
    Leader leader;
    for_each_kept([&](float logit, int token) {
      const float uniform = static_cast<float>(Random::mix(draw_.noise + token)) * 0x1p-64F;
      leader.meet(-nats(logit) - logf(-log1pf(-std::min(uniform, 1 - 0x1p-24F))), token);
    });
    return leader.of_team();
  }

  const float* logits_;
  int vocabulary_;
  Draw draw_;
  SamplerScratch& scratch_;
  float top_ = 0;
  float per_logit_ = 1;
  std::uint32_t deepest_ = (1U << kDepthBits) - 1;
};

}  // namespace switchglu
