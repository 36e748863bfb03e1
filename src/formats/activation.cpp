#include "switchglu/activation.h"

#include "core/refuse.h"

namespace switchglu {

Activation::Kind Activation::parse(std::string_view name) {
  for (const Kind kind : {Kind::kSwiGLU, Kind::kGeGLU, Kind::kClippedSwiGLU}) {
    if (name == to_string(kind)) return kind;
  }
  refuse("unknown activation '{}': expected swiglu, geglu or clipped_swiglu", name);
}

std::string_view to_string(Activation::Kind kind) {
  switch (kind) {
    case Activation::Kind::kSwiGLU: return "swiglu";
    case Activation::Kind::kGeGLU: return "geglu";
    case Activation::Kind::kClippedSwiGLU: return "clipped_swiglu";
  }
  return "unknown";
}

}  // namespace switchglu
