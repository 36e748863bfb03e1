#pragma once

// Families of which only the experts are known, since those differ from what config.json suggests.

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> experts_only() {
  const Family clamped{.name = "glm5_next", .experts = {Activation::Kind::kClampedSwiGLU}};
  const Family capped{.name = "inkling2", .experts = {.unsupported = "soft-cap their gate and up"}};
  const Family normed{.name = "muse_spark", .experts = {.unsupported = "normalize their outputs"}};
  return {clamped,
          clamped.renamed("hy_v4"),
          clamped.renamed("hy_v4_vl"),
          capped,
          capped.renamed("inkling2_loop"),
          {.name = "minimax_m3_vl", .experts = {Activation::Kind::kClippedSwiGLU}},
          normed,
          normed.renamed("ergo")};
}

}  // namespace switchglu::models
