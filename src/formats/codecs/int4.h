#pragma once

#include "formats/codec.h"

namespace switchglu {

/// The 4-bit weights of AWQ, GPTQ and compressed-tensors. They are affine too, but an offset as
/// exact as their zero points would take 32 bits.
struct Int4 : BasicCodec<UnsignedCode<4>,
                         GroupScalesAndZeroPoints<TypeList<BFloat16, Float16>, 32, 64, 128>> {
  static constexpr std::string_view kMode = "affine";
  static constexpr bool kHasGpuFp8 = true;
};

}  // namespace switchglu
