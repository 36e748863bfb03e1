#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// MLX's affine format: scale * code + offset. Scales may be negative.
template <int Bits>
struct Affine {
  static constexpr std::string_view kMode = "affine";
  using Code = UnsignedCode<Bits>;
  using ScaleTypes = TypeList<BFloat16, Float16, float>;
  static constexpr std::array kGroupSizes{32, 64, 128};
  static constexpr bool kHasOffsets = true;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace switchglu
