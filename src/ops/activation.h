#pragma once

// The one definition of the gated activations, for any `Value` with arithmetic, comparison and
// `?:`: float, double, or a compiler vector of floats. All have one form, so that a kernel has no
// branch:
//
//     g * sigmoid(g * (linear + cubic * g^2)) * (u + shift),   g = min(gate, limit),
//                                                              u = clamp(up, -limit, limit)
//
// Squared ReLU is that form with up given as gate too, and a slope so steep that the sigmoid is a
// step.

#include <cmath>
#include <cstdint>

#include "core/common.h"
#include "switchglu/activation.h"
#include "switchglu/tensor.h"

namespace switchglu {

constexpr bool has_alpha(Activation::Kind kind) { return kind == Activation::Kind::kClippedSwiGLU; }
constexpr bool has_limit(Activation::Kind kind) {
  return has_alpha(kind) || kind == Activation::Kind::kClampedSwiGLU;
}

/// Refuses a parameter that the activation uses and cannot have.
void check_activation(const Activation& activation);

template <class Value>
struct GateAndUp {
  Value gate, up;
};

template <class Value>
class GateForm {
 public:
  SWITCHGLU_INLINE explicit GateForm(const Activation& activation)
      : is_gelu_(activation.kind == Activation::Kind::kGeGLU),
        linear_(slope_of(activation)),
        shift_(has_alpha(activation.kind) ? 1.0F : 0.0F),
        limit_(Value{} + (has_limit(activation.kind) ? activation.limit : INFINITY)) {}

  template <class Sigmoid>
  SWITCHGLU_INLINE Value operator()(Value gate, Value up, const Sigmoid& sigmoid) const {
    const auto [g, u] = clamp(gate, up);
    return g * sigmoid(g * factor(g, kGeluCubic)) * (u + shift_);
  }

  /// Returns the derivatives by gate and by up. A clamp passes the derivative at the limit itself.
  template <class Sigmoid>
  [[nodiscard]] SWITCHGLU_INLINE GateAndUp<Value> derivatives(Value gate, Value up,
                                                              const Sigmoid& sigmoid) const {
    const auto [g, u] = clamp(gate, up);
    const Value s = sigmoid(g * factor(g, kGeluCubic));
    const Value by_gate = (s + g * s * (1.0F - s) * factor(g, 3 * kGeluCubic)) * (u + shift_);
    const Value by_up = up < -limit_ ? Value{} : g * s;
    return {gate > limit_ ? Value{} : by_gate, up > limit_ ? Value{} : by_up};
  }

 private:
  // GELU's (1 + tanh(t)) / 2 is sigmoid(2t), where t is sqrt(2 / pi) * (g + 0.044715 g^3).
  static constexpr float kGeluLinear = 1.5957691216F;
  static constexpr float kGeluCubic = 0.0713548163F;
  /// With this slope the sigmoid is exactly 0 or 1 for every g whose square does not underflow.
  static constexpr float kStep = 0x1p100F;

  SWITCHGLU_INLINE static float slope_of(const Activation& activation) {
    if (activation.kind == Activation::Kind::kGeGLU) return kGeluLinear;
    if (activation.kind == Activation::Kind::kRelu2) return kStep;
    return has_alpha(activation.kind) ? activation.alpha : 1.0F;
  }

  /// NaN passes through.
  [[nodiscard]] SWITCHGLU_INLINE GateAndUp<Value> clamp(Value gate, Value up) const {
    up = up > limit_ ? limit_ : up;
    return {gate > limit_ ? limit_ : gate, up < -limit_ ? -limit_ : up};
  }

  /// Without a cubic term, an infinite gate must not meet a coefficient of zero.
  [[nodiscard]] SWITCHGLU_INLINE Value factor(Value g, float cubic) const {
    return is_gelu_ ? linear_ + cubic * g * g : Value{} + linear_;
  }

  bool is_gelu_;
  float linear_;
  float shift_;
  Value limit_;
};

/// A gated activation by itself, or its backward pass, of at least one element. Pointers are
/// aligned only to their elements.
struct GatedActivation {
  Activation activation;
  DType dtype = DType::kFloat32;
  bool interleaved = false;
  std::int64_t rows = 0;
  std::int64_t columns = 0;  ///< of y
  const void* gate_up = nullptr;
  const void* y_gradient = nullptr;  ///< null in the forward pass
  void* out = nullptr;               ///< y, or the gradient of `gate_up`

  struct InputOffsets {
    std::int64_t first, second;
  };
  /// The gates and ups for `count` neighbouring elements of y lie in two runs of `count` elements.
  [[nodiscard]] SWITCHGLU_INLINE InputOffsets input_offsets(std::int64_t row, std::int64_t column,
                                                            int count) const {
    const std::int64_t first = 2 * row * columns + (interleaved ? 2 * column : column);
    return {first, first + (interleaved ? count : columns)};
  }
};

}  // namespace switchglu
