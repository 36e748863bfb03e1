#pragma once

#include <optional>

#include "switchglu/error.h"
#include "switchglu/routing_rule.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// Each token's experts, the best first.
struct Routes {
  MutableTensorView indices;  ///< [..., top_k] of int32
  MutableTensorView scores;   ///< [..., top_k] of float32
};

/// Chooses experts in one kernel. The same logits give the same ids on every device: of equals the
/// lower id wins, and NaN beats any number.
///
/// @param logits  [..., E] of float32, float16 or bfloat16
/// @param bias    [E], added to the scores only to choose; not for softmax
/// @param stream  a `cudaStream_t`
void route(const TensorView& logits, const RoutingRule& rule, const std::optional<TensorView>& bias,
           const Routes& routes, void* stream = nullptr);

}  // namespace switchglu
