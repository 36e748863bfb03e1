#pragma once

#include <array>
#include <string_view>

#include "core/type_list.h"
#include "formats/codes.h"

namespace switchglu {

/// Plain floating-point weights, of any width.
template <class T>
struct Unquantized {
  static constexpr std::string_view kMode = "none";
  using Code = FloatCode<T>;
  using ScaleTypes = TypeList<>;
  static constexpr std::array<int, 0> kGroupSizes{};
  static constexpr bool kHasOffsets = false;
  static constexpr bool kHasGlobalScale = false;
};

}  // namespace switchglu
