#pragma once

// The indexer of indexed attention, which chooses the positions that a token attends to. It pools
// the keys of each *group* of a few successive tokens, scores the whole groups by
//
//     score = sum over the indexer's heads of relu(query . pooled key)
//
// and keeps the best of them, the earliest among equals. A token also sees the group that is not
// yet whole.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "ops/radix_select.h"
#include "ops/rope.h"

namespace switchglu {

inline constexpr int kMaxIndexHeads = 16;

struct IndexShape {
  int heads = 0;
  int head_dim = 0;
  int group_tokens = 0;  ///< a divisor of `kPageTokens`
  int budget = 0;        ///< in groups

  [[nodiscard]] SWITCHGLU_INLINE int page_groups() const { return kPageTokens / group_tokens; }
  [[nodiscard]] SWITCHGLU_INLINE int whole_groups(int position) const {
    return (position + 1) / group_tokens;
  }
};

/// What the indexer's operators share. A group that is not yet whole has its partial mean in its
/// key's place, so a page is all the state that there is.
struct Index {
  IndexShape shape;
  Segments segments = {};
  const int* pages = nullptr;
  void* keys = nullptr;     ///< [page][group][head_dim]
  void* queries = nullptr;  ///< [token][head][head_dim]

  /// Returns the number of the page's place that the first token of a group has.
  [[nodiscard]] SWITCHGLU_INLINE int place_of(const Segment& segment, int group) const {
    const int position = group * shape.group_tokens;
    return pages[segment.page_table + position / kPageTokens] * kPageTokens +
           position % kPageTokens;
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* key(const Segment& segment, int group) const {
    return static_cast<X*>(keys) +
           std::int64_t{place_of(segment, group) / shape.group_tokens} * shape.head_dim;
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* query(int token, int head) const {
    return static_cast<X*>(queries) + (std::int64_t{token} * shape.heads + head) * shape.head_dim;
  }
};

/// Normalizes and rotates the new queries, and pools the new keys into the pages.
struct IndexAppend {
  Index index;
  DType dtype = DType::kFloat32;
  Strided x;  ///< each head's query, and then the key
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float epsilon = 0;
  Rotary rotary;
  /// [page][token][head_dim], or null. It keeps the partial mean after every token, so that a step
  /// can start wherever a draft was rejected.
  void* partial_means = nullptr;

  [[nodiscard]] int row_count() const { return index.segments.tokens * (index.shape.heads + 1); }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const IndexShape& shape = index.shape;
    const int token = row / (shape.heads + 1);
    const int head = row % (shape.heads + 1);
    const int position = index.segments.position_of(token);
    const X* from = x.row<X>(token) + head * shape.head_dim;
    if (head < shape.heads)
      return norm_and_rotate<Group>(from, query_norm, position, index.query<X>(token, head));

    // The last of a group's tokens in this step does the work for all of them.
    const Segment& segment = index.segments.at(token);
    const int earlier = position % shape.group_tokens;
    const bool is_whole = earlier + 1 == shape.group_tokens;
    if (!is_whole && token + 1 < segment.first + segment.count) return;
    const int new_tokens = std::min(earlier, token - segment.first) + 1;
    const int group = position / shape.group_tokens;
    X* key = index.key<X>(segment, group);
    // This gives the mean after one of the group's tokens.
    const auto mean_after = [&](int member) {
      if (partial_means == nullptr) return key;
      return static_cast<X*>(partial_means) +
             std::int64_t{index.place_of(segment, group) + member} * shape.head_dim;
    };
    const float share = 1 / static_cast<float>(shape.group_tokens);
    for_each_column<Group>(shape.head_dim, [&](int i) {
      // Each partial mean is rounded, so that the bits do not depend on where a step ends.
      X mean = new_tokens > earlier ? X{} : mean_after(earlier - new_tokens)[i];
      for (int back = new_tokens - 1; back >= 0; --back) {
        const X added = from[i - std::int64_t{back} * x.stride];
        mean = from_float<X>(to_float(mean) + share * to_float(added));
        if (partial_means != nullptr) mean_after(earlier - back)[i] = mean;
      }
      key[i] = mean;
    });
    if (is_whole) norm_and_rotate<Group>(key, key_norm, position - earlier, key);
  }

 private:
  /// The reduction is also the barrier that lets `to` be `from`.
  template <class Group, class X>
  SWITCHGLU_INLINE void norm_and_rotate(const X* from, const float* weights, int position,
                                        X* to) const {
    const int size = index.shape.head_dim;
    float squares = 0;
    for_each_column<Group>(size, [&](int i) { squares += to_float(from[i]) * to_float(from[i]); });
    const float factor = 1 / sqrtf(Group::sum(squares) / static_cast<float>(size) + epsilon);
    for_each_column<Group>(size / 2, [&](int pair) {
      const auto [low, high] = rotary.columns_of(pair, size);
      const auto [new_low, new_high] = rotary.angle(position, pair)
                                           .rotate({to_float(from[low]) * factor * weights[low],
                                                    to_float(from[high]) * factor * weights[high]});
      to[low] = from_float<X>(new_low);
      to[high] = from_float<X>(new_high);
    });
  }
};

/// Scores the groups, and lists each token's as `KeySelection` has them.
struct SelectKeys {
  Index index;
  DType dtype = DType::kFloat32;
  int max_groups = 0;  ///< of any sequence
  int* places = nullptr;

  [[nodiscard]] KeySelection result() const {
    return {places, std::countr_zero(static_cast<unsigned>(index.shape.group_tokens)),
            index.shape.budget};
  }
  /// Returns how many tokens' scores the workspace holds. A longer step takes several rounds.
  [[nodiscard]] int round_tokens() const {
    constexpr int kScores = 1 << 24;
    return std::min(index.segments.tokens, std::max(kScores / max_groups, +kPageTokens));
  }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return sizeof(float) * round_tokens() * max_groups;
  }
  /// Returns how many groups need a score. None does where all are within the budget.
  [[nodiscard]] SWITCHGLU_INLINE int scored_groups(int token) const {
    const int groups = index.shape.whole_groups(index.segments.position_of(token));
    return groups > index.shape.budget ? groups : 0;
  }

  /// The group's threads share `bins`.
  template <class Group>
  SWITCHGLU_INLINE void select(int token, const float* scores, RadixBins& bins) const {
    const int budget = index.shape.budget;
    const Segment& segment = index.segments.at(token);
    const int position = index.segments.position_of(token);
    const int groups = index.shape.whole_groups(position);
    int* list = places + std::int64_t{token} * (budget + 1);
    if (Group::rank() == 0 && groups * index.shape.group_tokens <= position)
      list[std::min(groups, budget)] = index.place_of(segment, groups);
    if (groups <= budget) {
      for_each_column<Group>(groups,
                             [&](int group) { list[group] = index.place_of(segment, group); });
      return;
    }

    // Scores are not negative, so their bits are in their order. The best has the least key.
    const auto key = [&](int group) { return ~(bits_of(scores[group]) << 1); };
    RadixSelect<Group> radix(bins, 32, budget);
    while (!radix.is_done()) {
      radix.find_digit([&](const auto& count) {
        for_each_column<Group>(groups, [&](int group) { count(key(group), 1); });
      });
    }
    const std::uint32_t worst = radix.bound();
    const auto ties = static_cast<int>(radix.still_wanted());

    // A thread lists neighbouring groups, after those that the lower ranks keep.
    const int share = ceil_div(groups, +Group::kSize);
    const int first = std::min(Group::rank() * share, groups);
    const int end = std::min(first + share, groups);
    int better = 0;
    int equal = 0;
    const auto count = [&](int group) {
      better += key(group) < worst ? 1 : 0;
      equal += key(group) == worst ? 1 : 0;
    };
    for (int group = first; group < end; ++group) count(group);
    better = Group::exclusive_sum(better);
    equal = Group::exclusive_sum(equal);
    for (int group = first; group < end; count(group++)) {
      if (key(group) < worst || (key(group) == worst && equal < ties))
        list[better + std::min(equal, ties)] = index.place_of(segment, group);
    }
  }
};

}  // namespace switchglu
