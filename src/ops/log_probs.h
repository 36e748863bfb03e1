#pragma once

// From rows of logits to a token's log-probability, and to those of the likeliest tokens. Each
// thread keeps the best of its own share in order, and the group then merges those lists.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/floats.h"

namespace switchglu {

struct LogProbs {
  static constexpr int kMaxTop = 20;
  static constexpr int kUnwanted = -1;

  struct Row {
    int top = kUnwanted;  ///< how many of the likeliest tokens are wanted
    int token = 0;        ///< of a row that was not sampled
  };
  struct Result {
    float log_prob;
    std::array<int, kMaxTop> top_tokens;
    std::array<float, kMaxTop> top_log_probs;
  };

  int count = 0;
  int vocabulary = 0;
  const float* logits = nullptr;
  /// The first `samples` rows' tokens are `sampled`, and their logits are `sampled_logits`.
  int samples = 0;
  const int* sampled = nullptr;
  const float* sampled_logits = nullptr;
  const Row* rows = nullptr;
  Result* results = nullptr;

  /// Every thread of the group calls this for the same row.
  template <class Group>
  SWITCHGLU_INLINE void apply(int index) const {
    const Row row = rows[index];
    const int token = index < samples ? sampled[index] : row.token;
    if (row.top == kUnwanted || token < 0) return;
    const float* own =
        (index < samples ? sampled_logits : logits) + std::int64_t{index} * vocabulary;

    // A key orders by logit, and equal ones by the lower token.
    const int kept = std::max(row.top, 1);
    std::array<std::uint64_t, kMaxTop + 1> best{};
    for (int i = Group::rank(); i < vocabulary; i += Group::kSize) {
      const std::uint64_t key =
          std::uint64_t{ordered_key(own[i])} << 32 | ~static_cast<std::uint32_t>(i);
      if (key < best[kept - 1]) continue;
      int place = kept - 1;
      for (; place > 0 && best[place - 1] < key; --place) best[place] = best[place - 1];
      best[place] = key;
    }
    int next = 0;
    const auto take_likeliest = [&] {
      const std::uint64_t key = Group::max(best[next]);
      if (key == best[next]) ++next;
      return static_cast<int>(~static_cast<std::uint32_t>(key));
    };

    int likeliest = take_likeliest();
    const float largest = own[likeliest];
    double sum = 0;
    for (int i = Group::rank(); i < vocabulary; i += Group::kSize) sum += expf(own[i] - largest);
    const float log_sum = logf(Group::sum(static_cast<float>(sum)));
    Result& result = results[index];
    if (Group::rank() == 0) result.log_prob = own[token] - largest - log_sum;
    for (int rank = 0; rank < row.top; ++rank) {
      if (rank > 0) likeliest = take_likeliest();
      if (Group::rank() != 0) continue;
      result.top_tokens[rank] = likeliest;
      result.top_log_probs[rank] = own[likeliest] - largest - log_sum;
    }
  }
};

}  // namespace switchglu
