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
  };

  Kind kind = Kind::kSwiGLU;
  float alpha = 1.702F;  ///< clipped SwiGLU only
  float limit = 7.0F;    ///< clipped SwiGLU only

  /// Reads "swiglu", "geglu" or "clipped_swiglu".
  static Kind parse(std::string_view name);
};

std::string_view to_string(Activation::Kind kind);

}  // namespace switchglu
