#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// OCP Microscaling FP4: an E2M1 code times a power of two.
struct Mxfp4 {
  static constexpr std::string_view kMode = "mxfp4";
  using Code = E2M1Code;
  using ScaleTypes = TypeList<E8M0>;
  static constexpr std::array kGroupSizes{32};
  static constexpr bool kHasOffsets = false;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace switchglu
