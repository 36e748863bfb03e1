#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// An E4M3 code times a float32 scale. A scale of a larger block is repeated for its groups.
struct Fp8 {
  static constexpr std::string_view kMode = "fp8";
  using Code = E4M3Code;
  using ScaleTypes = TypeList<float>;
  static constexpr std::array kGroupSizes{32, 64, 128};
  static constexpr bool kHasOffsets = false;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace switchglu
