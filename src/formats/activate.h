#pragma once

#include "core/portability.h"
#include "switchglu/activation.h"

namespace switchglu {

/// The one definition of the activations, for any `Value` with arithmetic, comparison and `?:`:
/// float, double, or a compiler vector of floats. The clamps let NaN through.
template <class Value, class Sigmoid>
SWITCHGLU_INLINE Value activate(const Activation& activation, Value gate, Value up,
                                const Sigmoid& sigmoid) {
  // Each has the form gate * sigmoid(z) * up.
  Value z = gate;
  if (activation.kind == Activation::Kind::kGeGLU) {
    // (1 + tanh(t)) / 2 is sigmoid(2t), and t is sqrt(2 / pi) * (g + 0.044715 g^3).
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = 0.0713548163F;
    z = gate * (kLinear + kCubic * gate * gate);
  } else if (activation.kind == Activation::Kind::kClippedSwiGLU) {
    const Value limit = Value{} + activation.limit;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up;
    up = (up < -limit ? -limit : up) + 1.0F;
    z = activation.alpha * gate;
  }
  return gate * sigmoid(z) * up;
}

}  // namespace switchglu
