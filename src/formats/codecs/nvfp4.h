#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// NVIDIA's FP4: an E2M1 code times an E4M3 scale, often subnormal, times the matrix's own scale.
struct Nvfp4 {
  static constexpr std::string_view kMode = "nvfp4";
  using Code = E2M1Code;
  using ScaleTypes = TypeList<E4M3>;
  static constexpr std::array kGroupSizes{16};
  static constexpr bool kHasOffsets = false;
  static constexpr bool kHasGlobalScale = true;
  /// MLX stores the matrix's largest magnitude, which the largest scale and code then stand for.
  static constexpr float kGlobalScaleDivisor = 448.0F * 6.0F;
};

}  // namespace switchglu
