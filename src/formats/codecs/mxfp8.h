#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// OCP Microscaling FP8: an E4M3 code times a power of two.
struct Mxfp8 {
  static constexpr std::string_view kMode = "mxfp8";
  using Code = E4M3Code;
  using ScaleTypes = TypeList<E8M0>;
  static constexpr std::array kGroupSizes{32};
  static constexpr bool kHasOffsets = false;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace switchglu
