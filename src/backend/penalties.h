#pragma once

// The stage between the logits and sampling: the repetition penalty, and masks.

#include <cmath>
#include <cstdint>

#include "core/portability.h"

namespace switchglu {

/// Changes rows of logits in place. There is at least one row.
struct Penalties {
  /// A row's tokens are `repeated` distinct ones that are penalized, and then `suppressed` ones
  /// that are masked.
  struct Row {
    int first = 0;  ///< in `tokens`
    int repeated = 0;
    int suppressed = 0;
    float repetition_penalty = 1;
  };

  int count = 0;
  int vocabulary = 0;
  float* logits = nullptr;
  const Row* rows = nullptr;
  const int* tokens = nullptr;
  void* stream = nullptr;

  /// Every lane of the `Team` calls this for the same row.
  template <class Team>
  SWITCHGLU_INLINE void apply(int index) const {
    const Row row = rows[index];
    float* row_logits = logits + std::int64_t{index} * vocabulary;
    for (int i = Team::lane(); i < row.repeated; i += Team::kLanes) {
      float& logit = row_logits[tokens[row.first + i]];
      logit = logit < 0 ? logit * row.repetition_penalty : logit / row.repetition_penalty;
    }
    Team::meet();  // A token may be in both lists.
    for (int i = Team::lane(); i < row.suppressed; i += Team::kLanes) {
      row_logits[tokens[row.first + row.repeated + i]] = -INFINITY;
    }
  }
};

}  // namespace switchglu
