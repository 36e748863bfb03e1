#pragma once

#include <cstdint>

#include "switchglu/routing_rule.h"
#include "switchglu/tensor.h"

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
};

}  // namespace switchglu
