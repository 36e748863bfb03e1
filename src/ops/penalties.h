#pragma once

#include <cmath>
#include <cstdint>

#include "core/floats.h"

namespace switchglu {

/// What is added to one token's logit.
struct LogitBias {
  int token;
  float bias;
};

/// Changes rows of logits in place, ahead of sampling: by the repetition penalty, then by biases,
/// and then by masks.
struct Penalties {
  /// A row's lists follow each other in this order.
  struct Row {
    int first = 0;       ///< in `words`
    int repeated = 0;    ///< distinct tokens, which are penalized
    int biased = 0;      ///< a `LogitBias` for each of some distinct tokens
    int suppressed = 0;  ///< tokens that are masked
    int allowed = 0;     ///< words with a bit for each token that is not masked, or 0 for all
    float repetition_penalty = 1;
  };

  int count = 0;
  int vocabulary = 0;
  float* logits = nullptr;
  const Row* rows = nullptr;
  const int* words = nullptr;
  float* unchanged = nullptr;  ///< gets a copy of the logits first, unless it is null

  /// Every thread of the group calls this for the same row. A token may be in every list.
  template <class Group>
  SWITCHGLU_INLINE void apply(int index) const {
    const Row row = rows[index];
    const std::int64_t start = std::int64_t{index} * vocabulary;
    float* own = logits + start;
    const int* list = words + row.first;
    const auto for_each = [](int size, const auto& visit) {
      for (int i = Group::rank(); i < size; i += Group::kSize) visit(i);
      Group::sync();
    };

    if (unchanged != nullptr) for_each(vocabulary, [&](int i) { unchanged[start + i] = own[i]; });
    for_each(row.repeated, [&](int i) {
      float& logit = own[list[i]];
      logit = logit < 0 ? logit * row.repetition_penalty : logit / row.repetition_penalty;
    });
    list += row.repeated;
    for_each(row.biased, [&](std::int64_t i) {
      const auto [token, bias] = load_unaligned<LogitBias>(list + 2 * i);
      own[token] += bias;
    });
    list += 2L * row.biased;
    for_each(row.suppressed, [&](int i) { own[list[i]] = -INFINITY; });
    list += row.suppressed;
    for_each(row.allowed > 0 ? vocabulary : 0, [&](int i) {
      if ((list[i / 32] >> i % 32 & 1) == 0) own[i] = -INFINITY;
    });
  }
};

}  // namespace switchglu
