// MXFP4 and NVFP4, with N rows and K columns. Their writers differ in names, and in what NVFP4's
// global scale means.
//
//     ModelOpt         compressed-tensors
//     weight           weight_packed         [N, K / 2]    bytes, with the low nibble first
//     weight_scale     weight_scale          [N, K / 32]   E8M0 for MXFP4, or
//                                            [N, K / 16]   E4M3 for NVFP4
//     weight_scale_2   weight_global_scale   NVFP4's one factor, or its one divisor
//
// DeepSeek-V4's MXFP4 has int8 bytes, and calls its scales `scale` or `weight_scale_inv`.

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {

Module from_mxfp4(const Source& source) {
  const std::string_view codes = source.first_of({"weight_packed", "weight"});
  source.allow_only("an MXFP4", {codes, source.scales_suffix(), "weight_zero_point"});
  check_symmetric(source.find("weight_zero_point"));
  const Part bytes = require(source.find(codes), kBytes, 2);
  return {.weight = as_words(bytes),
          .scales = require(source.find(source.scales_suffix()), kExponents, 2),
          .bias = source.find("bias"),
          .mode = std::string(Mxfp4::kMode),
          .columns = 2 * bytes->shape[1]};
}

Module from_nvfp4(const Source& source) {
  const bool is_modelopt = !source.find("weight_packed") && !source.find("weight_global_scale");
  const std::string_view codes = is_modelopt ? "weight" : "weight_packed";
  const std::string_view suffix = is_modelopt ? "weight_scale_2" : "weight_global_scale";
  source.allow_only("an NVFP4", {codes, "weight_scale", suffix, "weight_zero_point"});
  check_symmetric(source.find("weight_zero_point"));
  const Part bytes = require(source.find(codes), {DType::kUInt8}, 2);
  const Part global_scale = source.find(suffix);
  if (!global_scale) refuse("{} is missing", global_scale.name);
  return {.weight = as_words(bytes),
          .scales = require(source.find("weight_scale"), {DType::kE4M3}, 2),
          .bias = source.find("bias"),
          .global_scale = global_scale,
          .global = is_modelopt ? Module::Global::kFactor : Module::Global::kDivisor,
          .mode = std::string(Nvfp4::kMode),
          .columns = 2 * bytes->shape[1]};
}

}  // namespace switchglu::importers
