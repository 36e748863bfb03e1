#pragma once

#include "formats/codec.h"

namespace switchglu {

/// OCP Microscaling FP4: an E2M1 code times a power of two.
struct Mxfp4 : BasicCodec<E2M1Code, GroupScales<TypeList<E8M0>, 32>> {
  static constexpr std::string_view kMode = "mxfp4";
  static constexpr bool kHasUnpackedOps = true;
  static constexpr bool kHasGpuFp8 = true;
};

}  // namespace switchglu
