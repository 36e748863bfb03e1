#pragma once

#include "formats/codecs/affine.h"
#include "formats/codecs/fp8.h"
#include "formats/codecs/i_quants.h"
#include "formats/codecs/int4.h"
#include "formats/codecs/k_quants.h"
#include "formats/codecs/mxfp4.h"
#include "formats/codecs/mxfp8.h"
#include "formats/codecs/nvfp4.h"
#include "formats/codecs/unquantized.h"

namespace switchglu {

using Codecs = TypeList<                                               //
    Affine<2>, Affine<3>, Affine<4>, Affine<5>, Affine<6>, Affine<8>,  //
    Int4,                                                              //
    Mxfp4,                                                             //
    Mxfp8,                                                             //
    Nvfp4,                                                             //
    Fp8,                                                               //
    Unquantized<BFloat16>, Unquantized<Float16>, Unquantized<float>,   //
    Q2K, Q3K, Q4K, Q5K, Q6K,                                           //
    Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Iq4Nl, Iq4Xs>;

/// Calls `visitor(Codec{})` with the format's codec.
template <class Visitor>
decltype(auto) visit_codec(const Format& format, const Visitor& visitor) {
  return visit_type(Codecs{}, format.codec, visitor);
}

}  // namespace switchglu
