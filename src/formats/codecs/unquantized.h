#pragma once

#include "formats/codec.h"

namespace switchglu {

/// Plain floating-point weights, of any width.
template <class T>
struct Unquantized : BasicCodec<FloatCode<T>, NoScales> {
  static constexpr std::string_view kMode = "none";
};

}  // namespace switchglu
