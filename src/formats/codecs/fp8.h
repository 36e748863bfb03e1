#pragma once

#include "formats/codec.h"

namespace switchglu {

/// An E4M3 code times a float32 scale. A scale of a larger block is repeated for its groups.
struct Fp8 : BasicCodec<E4M3Code, GroupScales<TypeList<float>, 32, 64, 128>> {
  static constexpr std::string_view kMode = "fp8";
  static constexpr bool kHasUnpackedOps = true;
  static constexpr bool kHasGpuFp8 = true;
};

}  // namespace switchglu
