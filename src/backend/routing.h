#pragma once

#include "backend/ids.h"
#include "core/floats.h"

namespace switchglu {

/// Which experts each token goes to. A *pair* is one token with one of its `top_k` slots, numbered
/// token * top_k + slot.
struct Routing {
  static constexpr int kNoExpert = kNowhere;

  Ids ids = {};                  ///< null where there is one matrix, for every token
  const void* scores = nullptr;  ///< null where each pair's own row is wanted
  DType score_type = DType::kFloat32;
  int tokens = 0;
  int top_k = 0;
  int experts = 0;

  [[nodiscard]] SWITCHGLU_INLINE int pairs() const { return tokens * top_k; }

  [[nodiscard]] SWITCHGLU_INLINE int expert(int pair) const {
    return ids.data == nullptr ? 0 : ids.below(experts, pair);
  }

  /// May be anything, NaN included, where the pair has no expert.
  [[nodiscard]] SWITCHGLU_INLINE float score(int pair) const {
    if (scores == nullptr) return 1;
    return visit_float(score_type,
                       [&]<class T>(T) { return to_float(static_cast<const T*>(scores)[pair]); });
  }
};

}  // namespace switchglu
