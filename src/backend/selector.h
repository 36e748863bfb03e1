#pragma once

// The one definition of how a token's logits become its experts and scores.

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "backend/selection.h"
#include "core/arithmetic.h"
#include "formats/scoring.h"
#include "switchglu/plan.h"

namespace switchglu {

/// Routes one token among at most `kMost` experts. A `Team` of lanes works on it together:
///
///     kLanes, lane()     how many there are, and which this is
///     max, sum           of a value from each
///     is_first(flag)     whether this is the lowest lane that has it
///
/// Each lane keeps a run of the experts, its *share*, and the first lane the first run.
template <class Team, int kMost>
class Selector {
  using Key = std::uint32_t;
  using Scoring = RoutingRule::Scoring;
  static constexpr int kPlaces = kMost / Team::kLanes;
  template <class T>
  using Share = std::array<T, kPlaces>;

 public:
  SWITCHGLU_INLINE Selector(const Selection& selection, std::int64_t token)
      : selection_(selection), rule_(selection.rule), token_(token) {}

  SWITCHGLU_INLINE void run() const {
    Share<float> scores;
    Share<Key> keys;
    Share<int> slots;
    load(scores, selection_.logits, selection_.dtype, token_ * selection_.pitch);
    const bool is_softmax = rule_.scoring == Scoring::kSoftmax;
    is_softmax ? score_together(scores, keys) : score_each(scores, keys);
    if (rule_.top_groups < rule_.groups) reject_groups(keys);

    for_each([&](int place, int) { slots[place] = kNone; });
    for (int slot = 0; slot < rule_.top_k; ++slot) {
      take_best(keys, [&](int place, int) { slots[place] = slot; });
    }
    if (is_softmax && !kIsShort) exponentiate(scores, slots);
    write_routed(scores, slots);
    if (selection_.shared.count > 0) write_shared();
  }

 private:
  /// A short share is unrolled, so that it can stay in registers.
  static constexpr bool kIsShort = kPlaces <= 16;
  static constexpr int kNone = -1;
  static constexpr Key kTaken = 0;  ///< also the key of a place past the last expert
  static constexpr Key kSign = 1U << 31;

  /// The inverse of `ordered_key`.
  SWITCHGLU_INLINE static float value_of(Key key) {
    return float_from_bits((key & kSign) != 0 ? key ^ kSign : ~key);
  }

  /// Calls `visit(place, index)` for each place of this lane's share.
  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    if constexpr (kIsShort) {
      [&]<int... kPlace>(std::integer_sequence<int, kPlace...>) {
        (visit(kPlace, first_ + kPlace), ...);
      }(std::make_integer_sequence<int, kPlaces>());
    } else {
      for (int place = 0; place < places_; ++place) visit(place, first_ + place);
    }
  }

  /// Only for the indices in [first, end).
  template <class Visit>
  SWITCHGLU_INLINE void for_each(int first, int end, const Visit& visit) const {
    if constexpr (kIsShort) {
      for_each([&](int place, int index) {
        if (index >= first && index < end) visit(place, index);
      });
    } else {
      for (int i = std::max(first, first_); i < std::min(end, first_ + places_); ++i) {
        visit(i - first_, i);
      }
    }
  }

  /// With the type chosen once, a lane's loads are all in flight together.
  SWITCHGLU_INLINE void load(Share<float>& values, const void* array, DType dtype,
                             std::int64_t first) const {
    visit_float(dtype, [&]<class T>(T) {
      const T* row = static_cast<const T*>(array) + first;
      for_each([&](int place, int expert) {
        values[place] = to_float(row[std::min(expert, selection_.experts - 1)]);
      });
    });
  }

  [[nodiscard]] SWITCHGLU_INLINE Key key_of(int expert, float value) const {
    const Key key = ordered_key(value);
    return expert < selection_.experts ? key : kTaken;
  }

  /// Softmax, but for its denominator. It keeps the order of the logits, and would only lose some
  /// of their differences, so they are the keys.
  SWITCHGLU_INLINE void score_together(Share<float>& values, Share<Key>& keys) const {
    Key top = kTaken;
    for_each([&](int place, int expert) {
      keys[place] = key_of(expert, values[place]);
      top = std::max(top, keys[place]);
    });
    const float largest = value_of(Team::max(top));
    for_each([&](int place, int) {
      values[place] = kIsShort ? scoring::exp(values[place] - largest) : values[place] - largest;
    });
  }

  /// A long share puts this off, to skip the values that no score depends on.
  SWITCHGLU_INLINE void exponentiate(Share<float>& values, const Share<int>& slots) const {
    for_each([&](int place, int) {
      if (!rule_.normalize || slots[place] != kNone) values[place] = scoring::exp(values[place]);
    });
  }

  SWITCHGLU_INLINE void score_each(Share<float>& values, Share<Key>& keys) const {
    Share<float> biases;
    for_each([&](int place, int) { biases[place] = 0; });
    if (selection_.bias != nullptr) load(biases, selection_.bias, selection_.bias_type, 0);
    if (rule_.scoring == Scoring::kSigmoid) {
      for_each([&](int place, int) { values[place] = scoring::sigmoid(values[place]); });
    } else {
      for_each([&](int place, int) { values[place] = sqrtf(scoring::softplus(values[place])); });
    }
    for_each([&](int place, int expert) {
      keys[place] = key_of(expert, values[place] + biases[place]);
    });
  }

  struct Best {
    Key key = kTaken;
    int index = kNone;  ///< only in the lane that has it

    SWITCHGLU_INLINE void consider(Best other) {
      if (other.key > key) *this = other;
    }
    [[nodiscard]] SWITCHGLU_INLINE Best of_team() const {
      const Key largest = Team::max(key);
      return {largest, Team::is_first(key == largest) ? index : kNone};
    }
  };

  /// Takes the first of the largest keys. The lane that had it calls `visit(place, index)`.
  template <class Visit>
  SWITCHGLU_INLINE void take_best(Share<Key>& keys, const Visit& visit) const {
    Best mine;
    for_each([&](int place, int index) { mine.consider({keys[place], index}); });
    const int best = mine.of_team().index;
    for_each(best, best + 1, [&](int place, int index) {
      keys[place] = kTaken;
      visit(place, index);
    });
  }

  [[nodiscard]] SWITCHGLU_INLINE Key key_of_group(const Share<Key>& keys, int first,
                                                  int end) const {
    const auto best_but = [&](int ignored) {
      Best mine;
      for_each(first, end, [&](int place, int index) {
        if (index != ignored) mine.consider({keys[place], index});
      });
      return mine.of_team();
    };
    const Best best = best_but(kNone);
    if (rule_.scoring == Scoring::kSoftmax) return best.key;
    return ordered_key(value_of(best.key) + value_of(best_but(best.index).key));
  }

  SWITCHGLU_INLINE void reject_groups(Share<Key>& keys) const {
    const int size = selection_.experts / rule_.groups;
    Share<Key> group_keys;
    for_each([&](int place, int) { group_keys[place] = kTaken; });
    for (int group = 0; group < rule_.groups; ++group) {
      const Key key = key_of_group(keys, group * size, (group + 1) * size);
      for_each(group, group + 1, [&](int place, int) { group_keys[place] = key; });
    }
    for (int rank = 0; rank < rule_.groups; ++rank) {
      unsigned group = 0;
      take_best(group_keys, [&](int, int index) { group = index; });
      if (rank < rule_.top_groups) continue;
      const auto first = static_cast<int>(Team::max(group)) * size;
      for_each(first, first + size, [&](int place, int) { keys[place] = kTaken; });
    }
  }

  SWITCHGLU_INLINE void write_routed(const Share<float>& scores, const Share<int>& slots) const {
    float sum = 0;
    if (rule_.normalize) {
      for_each([&](int place, int) { sum += slots[place] != kNone ? scores[place] : 0; });
    } else {
      for_each(0, selection_.experts, [&](int place, int) { sum += scores[place]; });
    }
    const bool divides = rule_.normalize || rule_.scoring == Scoring::kSoftmax;
    const float factor = divides ? rule_.scale / (Team::sum(sum) + 1e-20F) : rule_.scale;
    const Slots row = row_of(selection_.routed);
    for_each([&](int place, int expert) {
      if (slots[place] == kNone) return;
      row.ids[slots[place]] = expert;
      row.scores[slots[place]] = scores[place] * factor;
    });
  }

  SWITCHGLU_INLINE void write_shared() const {
    const auto [first, count, is_gated] = selection_.shared;
    const std::int64_t gate = token_ * selection_.pitch + selection_.experts;
    const float score =
        is_gated ? scoring::sigmoid(read_float(selection_.logits, selection_.dtype, gate)) : 1;
    const Slots row = row_of(selection_.shared_slots);
    for (int slot = Team::lane(); slot < count; slot += Team::kLanes) {
      row.ids[slot] = first + slot;
      row.scores[slot] = score;
    }
  }

  [[nodiscard]] SWITCHGLU_INLINE Slots row_of(const Slots& slots) const {
    return {slots.ids + token_ * slots.pitch, slots.scores + token_ * slots.pitch};
  }

  const Selection& selection_;
  const RoutingRule& rule_;
  std::int64_t token_;
  int places_ = kIsShort ? kPlaces : ceil_div(selection_.experts, Team::kLanes);
  int first_ = Team::lane() * places_;
};

}  // namespace switchglu
