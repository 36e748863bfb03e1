#pragma once

// From logits to a token: temperature, top-k, top-p and min-p.
//
// Nothing is sorted. A token's *surprisal* here is how far its log-probability lies below the
// likeliest token's, in fixed point. Each filter lowers the greatest surprisal that is kept, which
// a radix select finds, so tokens of one surprisal stay or go together. The Gumbel-max trick then
// draws from those that are left.
//
// The vocabulary is divided into buckets. Once a bucket's likeliest token is filtered out, no pass
// reads the bucket again, so most passes read only a few.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/floats.h"
#include "core/random.h"
#include "ops/radix_select.h"

namespace switchglu {

/// One row's settings, which have been checked.
struct SamplingParams {
  float temperature = 0;
  int top_k = 0;  ///< 0 for all
  float top_p = 1;
  float min_p = 0;
  std::uint64_t noise = 0;  ///< seeds the Gumbel noise
};

/// Draws a token from each row of logits.
struct Sample {
  /// The result for logits whose largest is not finite, or that hold a NaN.
  static constexpr int kNoToken = -1;

  int count = 0;
  int vocabulary = 0;
  const float* logits = nullptr;
  const SamplingParams* params = nullptr;
  int* tokens = nullptr;
};

struct SampleScratch {
  RadixBins bins;
  std::array<float, 1024> bucket_max;
};

/// Several groups may split a row's vocabulary into `Parts`. Such a type has the group's `index`,
/// their `count`, and `max`, an all-reduce between the groups' threads of one rank. This one does
/// not split the row.
struct WholeRow {
  SWITCHGLU_INLINE static int index() { return 0; }
  SWITCHGLU_INLINE static int count() { return 1; }
  template <class T>
  SWITCHGLU_INLINE static T max(T value) {
    return value;
  }
};

/// A cooperative group's work on one row. Each of the groups that share a row scans a part of it
/// and draws from that part, but they all filter the whole, so the token does not depend on their
/// number.
template <class Group, class Parts = WholeRow>
class RowSampler {
 public:
  /// The group's threads share `scratch`.
  SWITCHGLU_INLINE RowSampler(const Sample& op, int row, SampleScratch& scratch)
      : logits_(op.logits + std::int64_t{row} * op.vocabulary),
        vocabulary_(op.vocabulary),
        params_(op.params[row]),
        scratch_(scratch) {}

  SWITCHGLU_INLINE int run() {
    const int likeliest = scan_buckets();
    max_logit_ = logits_[likeliest];
    if (!std::isfinite(max_logit_)) return Sample::kNoToken;
    if (params_.temperature < kMinTemperature || params_.top_k == 1) return likeliest;
    inverse_temperature_ = 1 / params_.temperature;

    if (params_.top_k > 0 || params_.top_p < 1) {
      for (int bucket = Group::rank(); bucket < kBuckets; bucket += Group::kSize)
        scratch_.bucket_max[bucket] = Parts::max(scratch_.bucket_max[bucket]);
    }
    if (params_.top_k > 0) {
      // The k likeliest tokens are at least as likely as the k-th largest bucket maximum.
      const auto one = [](float /*logit*/) { return 1U; };
      radix_select<true>(params_.top_k, one);
      radix_select<false>(params_.top_k, one);
    }
    if (params_.top_p < 1) keep_top_p();
    if (params_.min_p > 0)
      max_surprisal_ = std::min(max_surprisal_, fixed_point(-logf(params_.min_p)));
    return gumbel_max(likeliest);
  }

 private:
  static constexpr float kMinTemperature = 1e-5F;
  static constexpr int kSurprisalBits = 3 * kDigitBits;
  /// A token that is e to this power less likely than the likeliest is never drawn.
  static constexpr float kMaxNats = 32;
  static constexpr int kBuckets = SampleScratch().bucket_max.size();

  struct Tokens {
    int begin, end;
  };
  [[nodiscard]] SWITCHGLU_INLINE Tokens all() const { return {0, vocabulary_}; }
  [[nodiscard]] SWITCHGLU_INLINE Tokens own_part() const {
    const int length = round_up(ceil_div(vocabulary_, Parts::count()), +kBuckets);
    return {Parts::index() * length, std::min((Parts::index() + 1) * length, vocabulary_)};
  }

  /// The first token with the highest score.
  struct Argmax {
    float score = -INFINITY;
    int token = 0;

    /// A thread sees its tokens in order, and NaN beats all.
    SWITCHGLU_INLINE void consider(float other_score, int other_token) {
      if (other_score > score || std::isnan(other_score)) *this = {other_score, other_token};
    }
    [[nodiscard]] SWITCHGLU_INLINE int reduce() const {
      const std::uint64_t key =
          std::uint64_t{ordered_key(score)} << 32 | ~static_cast<std::uint32_t>(token);
      return static_cast<int>(~static_cast<std::uint32_t>(Parts::max(Group::max(key))));
    }
  };

  [[nodiscard]] SWITCHGLU_INLINE float nats(float logit) const {
    return (max_logit_ - logit) * inverse_temperature_;
  }
  SWITCHGLU_INLINE static std::uint32_t fixed_point(float nats) {
    return static_cast<std::uint32_t>(fminf(nats, kMaxNats) * ((1 << kSurprisalBits) / kMaxNats));
  }

  [[nodiscard]] SWITCHGLU_INLINE bool is_kept(float logit) const {
    return fixed_point(nats(logit)) <= max_surprisal_;
  }

  /// Calls `visit(logit, token)`. A lone thread's bucket is contiguous. A block's buckets
  /// interleave, so that its loads coalesce, with several in flight.
  template <class Visit>
  SWITCHGLU_INLINE void for_each_in(int bucket, Tokens tokens, const Visit& visit) const {
    if constexpr (Group::kSize == 1) {
      const int length = ceil_div(tokens.end - tokens.begin, kBuckets);
      const int first = tokens.begin + bucket * length;
      for (int token = first; token < std::min(first + length, tokens.end); ++token) {
        visit(logits_[token], token);
      }
    } else {
      constexpr int kLoads = 32;
      for (int first = tokens.begin + bucket; first < tokens.end; first += kLoads * kBuckets) {
        [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
          const float* from = logits_ + first;
          const std::array logits{(kAt * kBuckets < tokens.end - first
                                       ? from[std::ptrdiff_t{kAt} * kBuckets]
                                       : -INFINITY)...};
          (visit(logits[kAt], first + kAt * kBuckets), ...);
        }(std::make_integer_sequence<int, kLoads>());
      }
    }
  }

  /// Does the same for this thread's tokens that are still kept, or only for their buckets' maxima.
  template <bool kOnlyMaxima = false, class Visit>
  SWITCHGLU_INLINE void for_each_kept(Tokens tokens, const Visit& visit) const {
    for (int bucket = Group::rank(); bucket < kBuckets; bucket += Group::kSize) {
      const float top = scratch_.bucket_max[bucket];
      if (!is_kept(top)) continue;
      if constexpr (kOnlyMaxima) {
        visit(top, 0);
      } else {
        for_each_in(bucket, tokens, [&](float logit, int token) {
          if (is_kept(logit)) visit(logit, token);
        });
      }
    }
  }

  /// Finds the buckets' maxima, and returns the likeliest token.
  SWITCHGLU_INLINE int scan_buckets() {
    Argmax mine;
    for (int bucket = Group::rank(); bucket < kBuckets; bucket += Group::kSize) {
      Argmax best;
      for_each_in(bucket, own_part(), [&](float logit, int token) { best.consider(logit, token); });
      scratch_.bucket_max[bucket] = best.score;
      mine.consider(best.score, best.token);
    }
    return mine.reduce();
  }

  SWITCHGLU_INLINE void keep_top_p() {
    constexpr float kOne = 0x1p31F;
    float total = 0;
    for_each_kept(all(), [&](float logit, int /*token*/) { total += expf(-nats(logit)); });
    const float to_fixed_point = kOne / Group::sum(total);
    radix_select<false>(
        std::max(static_cast<std::uint32_t>(params_.top_p * kOne), 1U), [&](float logit) {
          return static_cast<std::uint32_t>(rintf(to_fixed_point * expf(-nats(logit))));
        });
  }

  /// Keeps the least surprisals whose weights add up to `wanted`. Each digit filters out buckets.
  template <bool kOnlyMaxima, class Weight>
  SWITCHGLU_INLINE void radix_select(std::uint32_t wanted, const Weight& weight) {
    for (RadixSelect<Group> select(scratch_.bins, kSurprisalBits, wanted); !select.is_done();) {
      select.find_digit([&](const auto& count) {
        for_each_kept<kOnlyMaxima>(all(), [&](float logit, int /*token*/) {
          count(fixed_point(nats(logit)), weight(logit));
        });
      });
      max_surprisal_ = std::min(max_surprisal_, select.bound());
    }
  }

  SWITCHGLU_INLINE static float gumbel(std::uint64_t bits) {
    return -logf(-log1pf(-std::min(static_cast<float>(bits) * 0x1p-64F, 1 - 0x1p-24F)));
  }

  /// Most tokens need no logarithm. The noise of a uniform u is at most -ln u, and bits with n
  /// leading zeros make a u of at least 2^-(n + 1).
  [[nodiscard]] SWITCHGLU_INLINE int gumbel_max(int likeliest) const {
    constexpr float kAboveLn2 = 0.7F;
    const float to_beat = gumbel(Random::mix(params_.noise + likeliest));
    Argmax best;
    for_each_kept(own_part(), [&](float logit, int token) {
      const std::uint64_t bits = Random::mix(params_.noise + token);
      const float bound = kAboveLn2 * static_cast<float>(leading_zeros(bits) + 1) - nats(logit);
      if (bound >= fmaxf(to_beat, best.score)) best.consider(gumbel(bits) - nats(logit), token);
    });
    return best.reduce();
  }

  SWITCHGLU_INLINE static int leading_zeros(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
    return __clzll(bits);
#else
    return std::countl_zero(bits);
#endif
  }

  const float* logits_;
  int vocabulary_;
  SamplingParams params_;
  SampleScratch& scratch_;
  float max_logit_ = 0;
  float inverse_temperature_ = 1;
  std::uint32_t max_surprisal_ = (1U << kSurprisalBits) - 1;
};

}  // namespace switchglu
