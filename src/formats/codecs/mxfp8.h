#pragma once

#include "formats/codec.h"

namespace switchglu {

/// OCP Microscaling FP8: an E4M3 code times a power of two.
struct Mxfp8 : BasicCodec<E4M3Code, GroupScales<TypeList<E8M0>, 32>> {
  static constexpr std::string_view kMode = "mxfp8";
  static constexpr bool kHasUnpackedOps = true;
};

}  // namespace switchglu
