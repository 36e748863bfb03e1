#pragma once

#include <cstdint>
#include <string_view>

namespace switchglu {

/// How an expert combines its gate and up projections.
struct Activation {
  enum class Kind : std::uint8_t {
    kSwiGLU,         ///< silu(gate) * up
    kGeGLU,          ///< gelu(gate) * up, in the tanh approximation
    kClippedSwiGLU,  ///< g * sigmoid(alpha * g) * (clamp(up, ±limit) + 1), g = min(gate, limit)
    kClampedSwiGLU,  ///< silu(min(gate, limit)) * clamp(up, ±limit)
    kRelu2,          ///< relu(up)^2, for experts that have no gate projection
  };

  /// DeepSeek-V4's, and the default for clamped SwiGLU.
  static constexpr float kClampedLimit = 10;

  Kind kind = Kind::kSwiGLU;
  float alpha = 1.702F;  ///< clipped SwiGLU only
  /// Clipped and clamped SwiGLU only. Its default follows the `kind` given at construction, and
  /// stays when another is assigned.
  float limit = kind == Kind::kClampedSwiGLU ? kClampedLimit : 7.0F;

  [[nodiscard]] constexpr bool has_gate() const { return kind != Kind::kRelu2; }

  /// Reads "swiglu", "geglu", "clipped_swiglu", "clamped_swiglu" or "relu2".
  static Kind parse(std::string_view name);
};

std::string_view to_string(Activation::Kind kind);

}  // namespace switchglu
