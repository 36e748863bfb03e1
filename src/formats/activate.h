#pragma once

#include "core/portability.h"
#include "switchglu/activation.h"

namespace switchglu {

/// The one definition of the activations, for any `Value` with arithmetic, comparison and `?:`:
/// float, double, or a compiler vector of floats. The clamps let NaN through.
template <class Value, class Sigmoid>
SWITCHGLU_INLINE Value activate(const Activation& activation, Value gate, Value up,
                                const Sigmoid& sigmoid) {
  switch (activation.kind) {
    case Activation::Kind::kSwiGLU: break;
    case Activation::Kind::kGeGLU: {
      // (1 + tanh(z)) / 2 is sigmoid(2z), and z is sqrt(2 / pi) * (g + 0.044715 g^3).
      constexpr float kLinear = 1.5957691216F;
      constexpr float kCubic = 0.0713548163F;
      return gate * sigmoid(gate * (kLinear + kCubic * gate * gate)) * up;
    }
    case Activation::Kind::kClippedSwiGLU: {
      const Value limit = Value{} + activation.limit;
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up;
      up = up < -limit ? -limit : up;
      return gate * sigmoid(activation.alpha * gate) * (up + 1.0F);
    }
  }
  return gate * sigmoid(gate) * up;
}

}  // namespace switchglu
