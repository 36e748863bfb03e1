#pragma once

// The router's second half: from logits to `topk_ids` and `topk_weights`.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>
#include <utility>

#include "core/floats.h"
#include "switchglu/plan.h"
#include "switchglu/route.h"

namespace switchglu {

/// Some of each token's columns in arrays of expert ids and routing weights.
struct TopKOutput {
  std::int32_t* ids = nullptr;
  float* scores = nullptr;
  int stride = 0;
};

/// Experts that every token goes to.
struct SharedExperts {
  int first = 0;
  int count = 0;
  bool is_gated = false;  ///< by the sigmoid of the logit after the routed experts'
};

/// Selects for at least one token, by a rule that `check_rule` has passed.
struct TopK {
  RoutingRule rule;
  std::int64_t tokens = 0;
  int experts = 0;
  const void* logits = nullptr;
  DType dtype = DType::kFloat32;
  int stride = 0;  ///< of the logits
  const void* bias = nullptr;
  DType bias_type = DType::kFloat32;
  TopKOutput routed = {};
  SharedExperts shared = {};
  TopKOutput shared_output = {};
  const float* expert_scales = nullptr;  ///< a factor of each expert's routing weight, or null
};

/// Refuses a rule that cannot choose from so many experts, or with a bias.
void check_rule(const RoutingRule& rule, std::int64_t experts, bool has_bias);

/// Refuses `routes` that do not hold `top_k` columns for each row of the input `name`.
TopKOutput check_routes(const Routes& routes, int top_k, std::string_view name,
                        const TensorView& input);

// Experts are ranked by these functions, so they use only operations that IEEE 754 defines to the
// bit, and leave no inexact product for a compiler to contract into an FMA: every device gets the
// same bits. Each is within a few units in the last place.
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

/// A cooperative group's work on one token, among at most `kMaxCount` experts. Each thread keeps a
/// contiguous *slice* of the experts, and the group takes the largest key `top_k` times.
template <class Group, int kMaxCount>
class TopKSelector {
  using Key = std::uint32_t;
  using Scoring = RoutingRule::Scoring;
  static constexpr int kItems = kMaxCount / Group::kSize;
  template <class T>
  using Slice = std::array<T, kItems>;

 public:
  SWITCHGLU_INLINE TopKSelector(const TopK& op, std::int64_t token)
      : op_(op), rule_(op.rule), token_(token) {}

  SWITCHGLU_INLINE void run() const {
    run([] {});
  }

  /// It calls `after_ids` once it has written the ids, and only then works out the scores.
  template <class Callback>
  SWITCHGLU_INLINE void run(const Callback& after_ids) const {
    Slice<float> scores;
    Slice<Key> keys;
    Slice<int> ranks;
    Slice<float> scales;
    if constexpr (kIsShort) scales = {};  // or a GPU would keep them in local memory
    // All the loads come first, so that their latencies overlap.
    load(scores, op_.logits, op_.dtype, token_ * op_.stride);
    if (op_.expert_scales != nullptr) load(scales, op_.expert_scales, DType::kFloat32, 0);
    const bool has_gate = op_.shared.count > 0 && op_.shared.is_gated;
    const float gate =
        has_gate ? read_float(op_.logits, op_.dtype, token_ * op_.stride + op_.experts) : 0;
    const bool is_softmax = rule_.scoring == Scoring::kSoftmax;
    if (is_softmax) {
      // Softmax keeps the order of the logits, and would only lose some of their differences.
      for_each([&](int item, int expert) { keys[item] = key_of(expert, scores[item]); });
    } else {
      score_each(scores, keys);
    }
    if (rule_.top_groups < rule_.groups) reject_groups(keys);

    for_each([&](int item, int) { ranks[item] = kNone; });
    for (int k = 0; k < rule_.top_k; ++k) {
      take_best(keys, [&](int item, int) { ranks[item] = k; });
    }
    const TopKOutput routed = row_of(op_.routed);
    const TopKOutput shared = row_of(op_.shared_output);
    for_each([&](int item, int expert) {
      if (ranks[item] != kNone) routed.ids[ranks[item]] = expert;
    });
    for_each_shared([&](int k) { shared.ids[k] = op_.shared.first + k; });
    after_ids();

    if (is_softmax) exponentiate(scores, ranks);
    write_scores(routed.scores, scores, scales, ranks);
    for_each_shared([&](int k) { shared.scores[k] = has_gate ? scoring::sigmoid(gate) : 1; });
  }

 private:
  /// A short slice is unrolled, so that it can stay in registers.
  static constexpr bool kIsShort = kItems <= 16;
  static constexpr int kNone = -1;
  static constexpr Key kTaken = 0;  ///< also the key of an item past the last expert
  static constexpr Key kSign = 1U << 31;

  /// Inverts `ordered_key`.
  SWITCHGLU_INLINE static float value_of(Key key) {
    return float_from_bits((key & kSign) != 0 ? key ^ kSign : ~key);
  }

  /// Calls `visit(item, index)` for each item of this thread's slice.
  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    if constexpr (kIsShort) {
      [&]<int... kItem>(std::integer_sequence<int, kItem...>) {
        (visit(kItem, first_ + kItem), ...);
      }(std::make_integer_sequence<int, kItems>());
    } else {
      for (int item = 0; item < items_; ++item) visit(item, first_ + item);
    }
  }

  /// Does the same for only the indices in [first, end).
  template <class Visit>
  SWITCHGLU_INLINE void for_each(int first, int end, const Visit& visit) const {
    if constexpr (kIsShort) {
      for_each([&](int item, int index) {
        if (static_cast<unsigned>(index - first) < static_cast<unsigned>(end - first))
          visit(item, index);
      });
    } else {
      for (int i = std::max(first, first_); i < std::min(end, first_ + items_); ++i) {
        visit(i - first_, i);
      }
    }
  }

  /// With the type chosen once, a thread's loads are all in flight together.
  SWITCHGLU_INLINE void load(Slice<float>& values, const void* array, DType dtype,
                             std::int64_t first) const {
    visit_float(dtype, [&]<class T>(T) {
      const T* row = static_cast<const T*>(array) + first;
      for_each([&](int item, int expert) {
        values[item] = to_float(row[std::min(expert, op_.experts - 1)]);
      });
    });
  }

  [[nodiscard]] SWITCHGLU_INLINE Key key_of(int expert, float value) const {
    const Key key = ordered_key(value);
    return expert < op_.experts ? key : kTaken;
  }

  /// Computes softmax but for its denominator. A long slice skips the values that no score depends
  /// on.
  SWITCHGLU_INLINE void exponentiate(Slice<float>& values, const Slice<int>& ranks) const {
    Key top = kTaken;
    for_each([&](int item, int expert) { top = std::max(top, key_of(expert, values[item])); });
    const float largest = value_of(Group::max(top));
    for_each([&](int item, int) {
      if (kIsShort || !rule_.normalize || ranks[item] != kNone)
        values[item] = scoring::exp(values[item] - largest);
    });
  }

  SWITCHGLU_INLINE void score_each(Slice<float>& values, Slice<Key>& keys) const {
    Slice<float> biases;
    for_each([&](int item, int) { biases[item] = 0; });
    if (op_.bias != nullptr) load(biases, op_.bias, op_.bias_type, 0);
    if (rule_.scoring == Scoring::kSigmoid) {
      for_each([&](int item, int) { values[item] = scoring::sigmoid(values[item]); });
    } else {
      for_each([&](int item, int) { values[item] = sqrtf(scoring::softplus(values[item])); });
    }
    for_each(
        [&](int item, int expert) { keys[item] = key_of(expert, values[item] + biases[item]); });
  }

  struct Best {
    Key key = kTaken;
    int index = kNone;  ///< only in the thread that has it

    SWITCHGLU_INLINE void consider(Best other) {
      if (other.key > key) *this = other;
    }
    [[nodiscard]] SWITCHGLU_INLINE Best reduce() const {
      const Key largest = Group::max(key);
      return {largest, Group::is_first(key == largest) ? index : kNone};
    }
  };

  /// Takes the first of the largest keys. The thread that had it calls `visit(item, index)`.
  template <class Visit>
  SWITCHGLU_INLINE void take_best(Slice<Key>& keys, const Visit& visit) const {
    Best mine;
    for_each([&](int item, int index) { mine.consider({keys[item], index}); });
    const int best = mine.reduce().index;
    for_each(best, best + 1, [&](int item, int index) {
      keys[item] = kTaken;
      visit(item, index);
    });
  }

  [[nodiscard]] SWITCHGLU_INLINE Key key_of_group(const Slice<Key>& keys, int first,
                                                  int end) const {
    const auto best_but = [&](int ignored) {
      Best mine;
      for_each(first, end, [&](int item, int index) {
        if (index != ignored) mine.consider({keys[item], index});
      });
      return mine.reduce();
    };
    const Best best = best_but(kNone);
    if (rule_.scoring == Scoring::kSoftmax) return best.key;
    return ordered_key(value_of(best.key) + value_of(best_but(best.index).key));
  }

  SWITCHGLU_INLINE void reject_groups(Slice<Key>& keys) const {
    const int size = op_.experts / rule_.groups;
    Slice<Key> group_keys;
    for_each([&](int item, int) { group_keys[item] = kTaken; });
    for (int group = 0; group < rule_.groups; ++group) {
      const Key key = key_of_group(keys, group * size, (group + 1) * size);
      for_each(group, group + 1, [&](int item, int) { group_keys[item] = key; });
    }
    for (int rank = 0; rank < rule_.groups; ++rank) {
      unsigned group = 0;
      take_best(group_keys, [&](int, int index) { group = index; });
      if (rank < rule_.top_groups) continue;
      const auto first = static_cast<int>(Group::max(group)) * size;
      for_each(first, first + size, [&](int item, int) { keys[item] = kTaken; });
    }
  }

  SWITCHGLU_INLINE void write_scores(float* to, const Slice<float>& scores,
                                     const Slice<float>& scales, const Slice<int>& ranks) const {
    float sum = 0;
    if (rule_.normalize) {
      for_each([&](int item, int) { sum += ranks[item] != kNone ? scores[item] : 0; });
    } else {
      for_each(0, op_.experts, [&](int item, int) { sum += scores[item]; });
    }
    const bool divides = rule_.normalize || rule_.scoring == Scoring::kSoftmax;
    const float factor = divides ? rule_.scale / (Group::sum(sum) + 1e-20F) : rule_.scale;
    for_each([&](int item, int) {
      if (ranks[item] != kNone)
        to[ranks[item]] = scores[item] * factor * (op_.expert_scales == nullptr ? 1 : scales[item]);
    });
  }

  template <class Visit>
  SWITCHGLU_INLINE void for_each_shared(const Visit& visit) const {
    for (int k = Group::rank(); k < op_.shared.count; k += Group::kSize) visit(k);
  }

  [[nodiscard]] SWITCHGLU_INLINE TopKOutput row_of(const TopKOutput& all) const {
    return {all.ids + token_ * all.stride, all.scores + token_ * all.stride};
  }

  const TopK& op_;
  const RoutingRule& rule_;
  std::int64_t token_;
  int items_ = kIsShort ? kItems : ceil_div(op_.experts, Group::kSize);
  int first_ = Group::rank() * items_;
};

}  // namespace switchglu
