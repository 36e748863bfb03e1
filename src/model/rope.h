#pragma once

// Rotary position embedding: plain, linear or YaRN.

#include <vector>

#include "backend/attention.h"
#include "checkpoint/config.h"

namespace switchglu::model {

struct Rope {
  std::vector<float> frequencies;  ///< radians a position, for half a head
  float gain = 1;                  ///< of queries and of keys
  double reach = 0;                ///< the context that YaRN stretches to, if it is used

  /// The cos/sin table of `count` positions from `first` on, as [position][half a head].
  [[nodiscard]] std::vector<Rotation::Turn> turns(int first, int count) const;
};

/// `theta` and `trained`, the length of the context, serve where the scaling is silent.
Rope read_rope(const Config& config, int head_size, double theta, int trained);

}  // namespace switchglu::model
