#include "switchglu/activation.h"

#include <cmath>

#include "core/refuse.h"
#include "formats/activate.h"

namespace switchglu {

Activation::Kind Activation::parse(std::string_view name) {
  for (const Kind kind :
       {Kind::kSwiGLU, Kind::kGeGLU, Kind::kClippedSwiGLU, Kind::kClampedSwiGLU}) {
    if (name == to_string(kind)) return kind;
  }
  refuse("unknown activation '{}': expected swiglu, geglu, clipped_swiglu or clamped_swiglu", name);
}

std::string_view to_string(Activation::Kind kind) {
  switch (kind) {
    case Activation::Kind::kSwiGLU: return "swiglu";
    case Activation::Kind::kGeGLU: return "geglu";
    case Activation::Kind::kClippedSwiGLU: return "clipped_swiglu";
    case Activation::Kind::kClampedSwiGLU: return "clamped_swiglu";
  }
  return "unknown";
}

void check_activation(const Activation& activation) {
  if (has_alpha(activation.kind) && !std::isfinite(activation.alpha)) {
    refuse("swiglu_alpha is {}: expected a finite number", activation.alpha);
  }
  if (has_limit(activation.kind) && (!std::isfinite(activation.limit) || activation.limit <= 0)) {
    refuse("swiglu_limit is {}: expected a finite number above 0", activation.limit);
  }
}

}  // namespace switchglu
