// FP8, with N rows and K columns. Whichever its name, the scale multiplies.
//
//     weight                             [N, K]   E4M3
//     weight_scale_inv or weight_scale   one for each block, for each row, or for all

#include "checkpoint/importers/importers.h"
#include "formats/codec_list.h"

namespace switchglu::importers {

Module from_fp8(const Source& source) {
  const std::string_view suffix =
      source.find("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  source.allow_only("an FP8", {"weight", suffix});
  const Part codes = require(source.find("weight"), {DType::kE4M3}, 2);
  Part scales = source.find(suffix);
  if (scales->shape.rank() < 2) {
    scales.tensor = TensorView{scales->data, scales->dtype, {scales->shape.elements(), 1}};
  }
  require(scales, kBlockScaleTypes, 2);

  const std::int64_t rows = codes->shape[0];
  const std::int64_t columns = codes->shape[1];
  const Scheme& scheme = source.scheme;
  const std::int64_t height = solve_block(rows, scales->shape[0], scheme.block_rows, scales, codes);
  const std::int64_t width =
      solve_block(columns, scales->shape[1], scheme.block_columns, scales, codes);
  const auto scale = [=, view = *scales](std::int64_t /*matrix*/, std::int64_t row,
                                         std::int64_t block) {
    return read_float(view.data, view.dtype, row / height * view.shape[1] + block);
  };
  return {
      .weight = as_words(codes),
      .scales = Groups({rows}, columns, width, scales).spread(scales.name, DType::kFloat32, scale),
      .bias = source.find("bias"),
      .mode = std::string(Fp8::kMode),
      .columns = columns};
}

}  // namespace switchglu::importers
