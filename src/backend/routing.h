#pragma once

#include <cstdint>

#include "core/floats.h"

namespace switchglu {

/// Which experts each token goes to. A *pair* is one token with one of its `top_k` slots, numbered
/// token * top_k + slot.
struct Routing {
  static constexpr int kNoExpert = -1;

  const void* ids = nullptr;
  const void* scores = nullptr;  ///< null where each pair's own row is wanted
  bool wide_ids = false;         ///< 64-bit rather than 32-bit
  DType score_type = DType::kFloat32;
  int tokens = 0;
  int top_k = 0;
  int experts = 0;

  [[nodiscard]] SWITCHGLU_INLINE int pairs() const { return tokens * top_k; }

  [[nodiscard]] SWITCHGLU_INLINE int expert(int pair) const {
    // Read as unsigned, a negative id is out of range too.
    const std::uint64_t id = wide_ids ? static_cast<const std::uint64_t*>(ids)[pair]
                                      : static_cast<const std::uint32_t*>(ids)[pair];
    return id < static_cast<std::uint64_t>(experts) ? static_cast<int>(id) : kNoExpert;
  }

  /// May be anything, NaN included, where the pair has no expert.
  [[nodiscard]] SWITCHGLU_INLINE float score(int pair) const {
    return visit_float(score_type,
                       [&]<class T>(T) { return to_float(static_cast<const T*>(scores)[pair]); });
  }
};

}  // namespace switchglu
