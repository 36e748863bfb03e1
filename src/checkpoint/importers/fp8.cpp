// FP8 and MXFP8, with N rows and K columns. Whichever its name, the scale multiplies, unless the
// configuration is GPTQModel's.
//
//     weight                                    [N, K]   E4M3
//     weight_scale_inv, weight_scale or scale   one for each block, for each row, or for all

#include "checkpoint/importers/block_scales.h"
#include "checkpoint/importers/importers.h"
#include "formats/codec_list.h"

namespace switchglu::importers {

Module from_fp8(const Source& source) {
  source.allow_only("an FP8", {"weight", source.scales_suffix(), "weight_zero_point"});
  check_symmetric(source.find("weight_zero_point"));
  const Part codes = require(source.find("weight"), {DType::kE4M3}, 2);
  const Part stored = source.find(source.scales_suffix());
  const BlockScales scales(stored, codes, false, source.scheme);
  return {.weight = as_words(codes),
          .scales = scales.is_microscaled() ? stored : scales.spread({codes->shape[0]}),
          .bias = source.find("bias"),
          .mode = std::string(scales.is_microscaled() ? Mxfp8::kMode : Fp8::kMode),
          .columns = codes->shape[1]};
}

}  // namespace switchglu::importers
