#pragma once

#include "formats/codec.h"

namespace switchglu {

/// MLX's affine format: scale * code + offset. Scales may be negative.
template <int Bits>
struct Affine : BasicCodec<UnsignedCode<Bits>,
                           GroupScalesAndOffsets<TypeList<BFloat16, Float16, float>, 32, 64, 128>> {
  static constexpr std::string_view kMode = "affine";
  static constexpr bool kHasUnpackedOps = true;
  static constexpr bool kHasGpuFp8 = Bits == 4;
};

}  // namespace switchglu
