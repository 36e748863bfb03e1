#pragma once

#include <cstdint>

namespace switchglu {

/// How one token is drawn, by values that have been checked.
struct Draw {
  float temperature = 0;
  int top_k = 0;  ///< 0 for all
  float top_p = 1;
  float min_p = 0;
  std::uint64_t noise = 0;  ///< the same gives the same token
};

/// A token from each row of logits, of which there is at least one.
struct Drawing {
  /// For logits whose largest is not finite, or that hold a NaN.
  static constexpr int kNoToken = -1;

  int count = 0;
  int vocabulary = 0;
  const float* logits = nullptr;
  const Draw* draws = nullptr;
  int* tokens = nullptr;
  void* stream = nullptr;
};

}  // namespace switchglu
