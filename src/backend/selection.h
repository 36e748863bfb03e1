#pragma once

// The one definition of how a token's logits become its experts and scores.

#include <cstdint>

#include "formats/scoring.h"
#include "switchglu/plan.h"

namespace switchglu {

/// Some of each token's slots in arrays of ids and scores.
struct Slots {
  std::int32_t* ids = nullptr;
  float* scores = nullptr;
  int pitch = 0;
};

/// Experts that every token goes to.
struct SharedExperts {
  int first = 0;
  int count = 0;
  bool is_gated = false;  ///< by the sigmoid of the logit after the routed experts'
};

/// For at least one token, by a rule that has been checked.
struct Selection {
  RoutingRule rule;
  std::int64_t tokens = 0;
  int experts = 0;
  const void* logits = nullptr;
  DType dtype = DType::kFloat32;
  int pitch = 0;  ///< of the logits
  const void* bias = nullptr;
  DType bias_type = DType::kFloat32;
  Slots routed = {};
  SharedExperts shared = {};
  Slots shared_slots = {};
  void* stream = nullptr;

  /// Of the scratch memory that one token needs.
  [[nodiscard]] constexpr int scratch_words() const { return experts + rule.groups + rule.top_k; }
};

/// Routes one token. A `Team` of lanes works on it together:
///
///     kLanes, lane()     how many there are, and which this is
///     max, min, sum      of a value from each
///     sync()             lets each see what the others have written
template <class Team>
class Selector {
  using Key = std::uint32_t;
  using Scoring = RoutingRule::Scoring;

 public:
  SWITCHGLU_INLINE Selector(const Selection& selection, std::int64_t token, Key* scratch)
      : selection_(selection),
        rule_(selection.rule),
        token_(token),
        keys_(scratch),
        group_keys_(keys_ + selection.experts),
        chosen_(group_keys_ + rule_.groups) {}

  SWITCHGLU_INLINE void run() const {
    for_each(selection_.experts, [&](int expert) { keys_[expert] = key_of(rank_of(expert)); });
    if (rule_.top_groups < rule_.groups) reject_groups();
    for (int slot = 0; slot < rule_.top_k; ++slot) {
      const int expert = take_best(keys_, 0, selection_.experts).index;
      if (Team::lane() == 0) chosen_[slot] = expert;
    }
    Team::sync();
    write_routed();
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

  /// An index always falls to the same lane, which therefore sees its own writes.
  template <class Visit>
  SWITCHGLU_INLINE static void for_each(int first, int end, const Visit& visit) {
    const int skipped = static_cast<unsigned>(Team::lane() - first) % Team::kLanes;
    for (int index = first + skipped; index < end; index += Team::kLanes) visit(index);
  }
  template <class Visit>
  SWITCHGLU_INLINE static void for_each(int end, const Visit& visit) {
    for_each(0, end, visit);
  }
  SWITCHGLU_INLINE static bool is_mine(unsigned index) {
    return index % Team::kLanes == static_cast<unsigned>(Team::lane());
  }

  struct Best {
    Key key;
    unsigned index;
  };

  /// The first of the largest keys, but for the one at `ignored`.
  SWITCHGLU_INLINE static Best find_best(const Key* keys, int first, int end, int ignored = -1) {
    Best mine{kTaken, ~0U};
    for_each(first, end, [&](int index) {
      const Key key = keys[index];
      if (key > mine.key && index != ignored) mine = {key, static_cast<unsigned>(index)};
    });
    const Key key = Team::max(mine.key);
    return {key, Team::min(mine.key == key ? mine.index : ~0U)};
  }

  SWITCHGLU_INLINE static Best take_best(Key* keys, int first, int end) {
    const Best best = find_best(keys, first, end);
    if (is_mine(best.index)) keys[best.index] = kTaken;
    return best;
  }

  [[nodiscard]] SWITCHGLU_INLINE float logit(int column) const {
    return read_float(selection_.logits, selection_.dtype, token_ * selection_.pitch + column);
  }

  /// Softmax's still lacks its denominator.
  [[nodiscard]] SWITCHGLU_INLINE float score_of(int expert, float largest_logit) const {
    if (rule_.scoring == Scoring::kSoftmax) return scoring::exp(logit(expert) - largest_logit);
    if (rule_.scoring == Scoring::kSigmoid) return scoring::sigmoid(logit(expert));
    return sqrtf(scoring::softplus(logit(expert)));
  }

  /// Softmax keeps the order of the logits, and would only lose some of their differences.
  [[nodiscard]] SWITCHGLU_INLINE float rank_of(int expert) const {
    if (rule_.scoring == Scoring::kSoftmax) return logit(expert);
    const bool is_biased = selection_.bias != nullptr;
    return score_of(expert, 0) +
           (is_biased ? read_float(selection_.bias, selection_.bias_type, expert) : 0);
  }

  SWITCHGLU_INLINE void reject_groups() const {
    const int size = selection_.experts / rule_.groups;
    for (int group = 0; group < rule_.groups; ++group) {
      const int first = group * size;
      const Best best = find_best(keys_, first, first + size);
      Key key = best.key;
      if (rule_.scoring != Scoring::kSoftmax) {
        const Key second = find_best(keys_, first, first + size, best.index).key;
        key = key_of(value_of(key) + value_of(second));
      }
      if (is_mine(group)) group_keys_[group] = key;
    }
    for (int i = 0; i < rule_.top_groups; ++i) take_best(group_keys_, 0, rule_.groups);
    Team::sync();
    for_each(selection_.experts, [&](int expert) {
      if (group_keys_[expert / size] != kTaken) keys_[expert] = kTaken;
    });
  }

  SWITCHGLU_INLINE void write_routed() const {
    const float largest = logit(chosen_[0]);
    float sum = 0;
    if (rule_.normalize) {
      for_each(rule_.top_k, [&](int slot) { sum += score_of(chosen_[slot], largest); });
      sum = Team::sum(sum) + 1e-20F;
    } else if (rule_.scoring == Scoring::kSoftmax) {
      for_each(selection_.experts, [&](int expert) { sum += score_of(expert, largest); });
      sum = Team::sum(sum);
    } else {
      sum = 1;
    }
    for_each(rule_.top_k, [&](int slot) {
      const int expert = chosen_[slot];
      write(selection_.routed, slot, expert, score_of(expert, largest) / sum * rule_.scale);
    });
  }

  SWITCHGLU_INLINE void write_shared() const {
    const SharedExperts& shared = selection_.shared;
    for_each(shared.count, [&](int slot) {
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
  Key* keys_;
  Key* group_keys_;
  Key* chosen_;
};

}  // namespace switchglu
