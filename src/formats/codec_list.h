#pragma once

// A codec describes a format to the loader and the kernels:
//
//     weight = global scale * (scale[group] * Code::value(code) + offset[group])
//
// kMode            its name in a checkpoint
// Code             an element code from formats/codes.h
// ScaleTypes       the types that scales and, independently, offsets may have; none if unscaled
// kGroupSizes      how many consecutive weights of a row may share a scale, ascending
// kHasOffsets      whether each group has an offset
// kHasGlobalScale  whether a matrix may have a float32 scale of its own; if so, the stored value
//                  over kGlobalScaleDivisor is the global scale above

#include "core/type_list.h"
#include "formats/codecs/affine.h"
#include "formats/codecs/fp8.h"
#include "formats/codecs/mxfp4.h"
#include "formats/codecs/mxfp8.h"
#include "formats/codecs/nvfp4.h"
#include "formats/codecs/unquantized.h"

namespace switchglu {

using Codecs = TypeList<                                               //
    Affine<2>, Affine<3>, Affine<4>, Affine<5>, Affine<6>, Affine<8>,  //
    Mxfp4,                                                             //
    Mxfp8,                                                             //
    Nvfp4,                                                             //
    Fp8,                                                               //
    Unquantized<BFloat16>, Unquantized<Float16>, Unquantized<float>>;

template <class Codec>
inline constexpr bool kIsScaled = Codec::ScaleTypes::kSize > 0;

/// Calls `visitor(T{})` with the one of a codec's `ScaleTypes` that `dtype` stands for.
template <class First, class... Rest, class Visitor>
SWITCHGLU_INLINE void visit_scale_type(TypeList<First, Rest...> /*types*/, DType dtype,
                                       const Visitor& visitor) {
  if constexpr (sizeof...(Rest) > 0) {
    if (dtype != kDTypeOf<First>) {
      visit_scale_type(TypeList<Rest...>{}, dtype, visitor);
      return;
    }
  }
  visitor(First{});
}

}  // namespace switchglu
