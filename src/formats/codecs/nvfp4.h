#pragma once

#include "formats/codec.h"

namespace switchglu {

/// NVIDIA's FP4: an E2M1 code times an E4M3 scale, often subnormal, times the matrix's own scale.
struct Nvfp4 : BasicCodec<E2M1Code, TwoLevelScales<TypeList<E4M3>, 16>> {
  static constexpr std::string_view kMode = "nvfp4";
  static constexpr bool kHasUnpackedOps = true;
  static constexpr bool kHasGpuFp8 = true;
  /// MLX stores the matrix's largest magnitude, which the largest scale and code then stand for.
  static constexpr float kGlobalScaleDivisor = 448.0F * 6.0F;
};

}  // namespace switchglu
