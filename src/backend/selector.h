#pragma once

// The one definition of how a token's logits become its experts and scores.

#include <array>
#include <cstdint>
#include <utility>

#include "backend/selection.h"
#include "formats/scoring.h"
#include "switchglu/plan.h"

namespace switchglu {

/// Routes one token among at most `kMost` experts. A `Team` of lanes works on it together:
///
///     kLanes, lane()     how many there are, and which this is
///     max, min, sum      of a value from each
///
/// Item i of any list belongs to lane i % kLanes, which keeps it at place i / kLanes of an array.
template <class Team, int kMost>
class Selector {
  using Key = std::uint32_t;
  using Scoring = RoutingRule::Scoring;
  template <class T, int kItems = kMost>
  using Share = std::array<T, kItems / Team::kLanes>;

 public:
  SWITCHGLU_INLINE Selector(const Selection& selection, std::int64_t token)
      : selection_(selection), rule_(selection.rule), token_(token) {}

  SWITCHGLU_INLINE void run() const {
    const int experts = selection_.experts;
    Share<float> logits;
    Share<float> biases;
    load(logits, selection_.logits, selection_.dtype, token_ * selection_.pitch);
    if (selection_.bias != nullptr) load(biases, selection_.bias, selection_.bias_type, 0);
    // Softmax keeps the order of the logits, and would only lose some of their differences.
    Share<Key> keys;
    if (rule_.scoring == Scoring::kSoftmax) {
      for_each(0, experts, [&](int place, int) { keys[place] = key_of(logits[place]); });
    } else {
      for_each(0, experts, [&](int place, int) {
        const float bias = selection_.bias != nullptr ? biases[place] : 0;
        keys[place] = key_of(score_of(logits[place], 0) + bias);
      });
    }
    if (rule_.top_groups < rule_.groups) reject_groups(keys);

    Share<int, kMaxTopK> chosen{};
    float largest = 0;
    for (int slot = 0; slot < rule_.top_k; ++slot) {
      const Best best = take_best(keys, experts);
      if (slot == 0) largest = value_of(best.key);
      for_each<kMaxTopK>(slot, slot + 1, [&](int place, int) { chosen[place] = best.index; });
    }
    write_routed(chosen, logits, largest);
    write_shared();
  }

 private:
  static constexpr Key kTaken = 0;
  static constexpr Key kSign = 1U << 31;

  /// In the order of the values, with NaN on top, and above `kTaken`.
  SWITCHGLU_INLINE static Key key_of(float value) {
    const Key bits = bits_of(value);
    if (std::isnan(value)) return ~Key{0};
    return value < 0 ? ~bits : bits | kSign;
  }
  SWITCHGLU_INLINE static float value_of(Key key) {
    return float_from_bits((key & kSign) != 0 ? key ^ kSign : ~key);
  }

  /// Calls `visit(place, item)` for this lane's items in [first, end). A short share is unrolled,
  /// so that it can stay in registers.
  template <int kItems = kMost, class Visit>
  SWITCHGLU_INLINE static void for_each(int first, int end, const Visit& visit) {
    constexpr int kPlaces = kItems / Team::kLanes;
    const auto visit_place = [&](int place) {
      const int item = place * Team::kLanes + Team::lane();
      if (item >= first && item < end) visit(place, item);
    };
    if constexpr (kPlaces <= 16) {
      [&]<int... kPlace>(std::integer_sequence<int, kPlace...>) {
        (visit_place(kPlace), ...);
      }(std::make_integer_sequence<int, kPlaces>());
    } else {
      for (int place = first / Team::kLanes; place * Team::kLanes < end; ++place) {
        visit_place(place);
      }
    }
  }

  /// With the type chosen once, a lane's loads are all in flight together.
  SWITCHGLU_INLINE void load(Share<float>& values, const void* array, DType dtype,
                             std::int64_t first) const {
    visit_float(dtype, [&]<class T>(T) {
      Share<T> stored;
      const T* row = static_cast<const T*>(array) + first;
      for_each(0, selection_.experts, [&](int place, int expert) { stored[place] = row[expert]; });
      for_each(0, selection_.experts,
               [&](int place, int) { values[place] = to_float(stored[place]); });
    });
  }

  struct Best {
    Key key;
    int index;
  };

  /// The first of the largest keys, but for the one at `ignored`.
  SWITCHGLU_INLINE static Best find_best(const Share<Key>& keys, int first, int end,
                                         int ignored = -1) {
    Best mine{kTaken, kMost};
    for_each(first, end, [&](int place, int index) {
      if (keys[place] > mine.key && index != ignored) mine = {keys[place], index};
    });
    const Key key = Team::max(mine.key);
    return {key, Team::min(mine.key == key ? mine.index : kMost)};
  }

  SWITCHGLU_INLINE static Best take_best(Share<Key>& keys, int count) {
    const Best best = find_best(keys, 0, count);
    for_each(best.index, best.index + 1, [&](int place, int) { keys[place] = kTaken; });
    return best;
  }

  SWITCHGLU_INLINE void reject_groups(Share<Key>& keys) const {
    const int size = selection_.experts / rule_.groups;
    Share<Key> group_keys;
    for (int group = 0, first = 0; group < rule_.groups; ++group, first += size) {
      const Best best = find_best(keys, first, first + size);
      Key key = best.key;
      if (rule_.scoring != Scoring::kSoftmax) {
        const Key second = find_best(keys, first, first + size, best.index).key;
        key = key_of(value_of(key) + value_of(second));
      }
      for_each(group, group + 1, [&](int place, int) { group_keys[place] = key; });
    }
    for (int rank = 0; rank < rule_.groups; ++rank) {
      const int first = take_best(group_keys, rule_.groups).index * size;
      if (rank < rule_.top_groups) continue;
      for_each(first, first + size, [&](int place, int) { keys[place] = kTaken; });
    }
  }

  [[nodiscard]] SWITCHGLU_INLINE float logit(int column) const {
    return visit_float(selection_.dtype, [&]<class T>(T) {
      return to_float(static_cast<const T*>(selection_.logits)[token_ * selection_.pitch + column]);
    });
  }

  /// Softmax's still lacks its denominator.
  [[nodiscard]] SWITCHGLU_INLINE float score_of(float logit, float largest_logit) const {
    if (rule_.scoring == Scoring::kSoftmax) return scoring::exp(logit - largest_logit);
    if (rule_.scoring == Scoring::kSigmoid) return scoring::sigmoid(logit);
    return sqrtf(scoring::softplus(logit));
  }

  SWITCHGLU_INLINE void write_routed(const Share<int, kMaxTopK>& chosen, const Share<float>& logits,
                                     float largest) const {
    Share<float, kMaxTopK> scores{};
    float sum = 0;
    for_each<kMaxTopK>(0, rule_.top_k, [&](int place, int) {
      scores[place] = score_of(logit(chosen[place]), largest);
      sum += scores[place];
    });
    if (!rule_.normalize && rule_.scoring == Scoring::kSoftmax) {
      sum = 0;
      for_each(0, selection_.experts,
               [&](int place, int) { sum += scoring::exp(logits[place] - largest); });
    }
    const bool divides = rule_.normalize || rule_.scoring == Scoring::kSoftmax;
    sum = divides ? Team::sum(sum) + 1e-20F : 1;
    for_each<kMaxTopK>(0, rule_.top_k, [&](int place, int slot) {
      write(selection_.routed, slot, chosen[place], scores[place] / sum * rule_.scale);
    });
  }

  SWITCHGLU_INLINE void write_shared() const {
    const SharedExperts& shared = selection_.shared;
    for_each<kMaxTopK>(0, shared.count, [&](int, int slot) {
      write(selection_.shared_slots, slot, shared.first + slot,
            shared.is_gated ? scoring::sigmoid(logit(selection_.experts)) : 1);
    });
  }

  SWITCHGLU_INLINE void write(const Slots& slots, int slot, int expert, float score) const {
    slots.ids[token_ * slots.pitch + slot] = expert;
    slots.scores[token_ * slots.pitch + slot] = score;
  }

  const Selection& selection_;
  const RoutingRule& rule_;
  std::int64_t token_;
};

}  // namespace switchglu
