#pragma once

#include <cmath>

#include "core/portability.h"
#include "switchglu/activation.h"

namespace switchglu {

/// The one definition of the activations, for any `Value` with arithmetic, comparison and `?:`:
/// float, double, or a compiler vector of floats. All have one form, so that a kernel's epilogue
/// has no branch. The clamps let NaN through.
template <class Value, class Sigmoid>
SWITCHGLU_INLINE Value activate(const Activation& activation, Value gate, Value up,
                                const Sigmoid& sigmoid) {
  const bool clips = activation.kind == Activation::Kind::kClippedSwiGLU;
  // GELU's (1 + tanh(t)) / 2 is sigmoid(2t), where t is sqrt(2 / pi) * (g + 0.044715 g^3).
  const bool is_gelu = activation.kind == Activation::Kind::kGeGLU;
  const float alpha = clips ? activation.alpha : 1.0F;
  const float linear = is_gelu ? 1.5957691216F : alpha;
  const float cubic = is_gelu ? 0.0713548163F : 0.0F;
  const Value limit = Value{} + (clips ? activation.limit : INFINITY);

  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  up = up < -limit ? -limit : up;
  return gate * sigmoid(gate * (linear + cubic * gate * gate)) * (up + (clips ? 1.0F : 0.0F));
}

}  // namespace switchglu
