// NVFP4, with N rows and K columns. Its two writers differ in names, and in their global scale.
//
//     ModelOpt         compressed-tensors
//     weight           weight_packed         [N, K / 2]    bytes, with the low nibble first
//     weight_scale     weight_scale          [N, K / 16]   E4M3
//     weight_scale_2   weight_global_scale   one factor, or one divisor

#include "checkpoint/importers/importers.h"
#include "formats/codec_list.h"

namespace switchglu::importers {
namespace {

Module from_nvfp4(const Source& source, std::string_view codes, std::string_view global_scale,
                  Module::Global global) {
  source.allow_only("an NVFP4", {codes, "weight_scale", global_scale});
  const Part bytes = require(source.find(codes), {DType::kUInt8}, 2);
  return {.weight = as_words(bytes),
          .scales = require(source.find("weight_scale"), {DType::kE4M3}, 2),
          .bias = source.find("bias"),
          .global_scale = source.find(global_scale),
          .global = global,
          .mode = std::string(Nvfp4::kMode),
          .columns = 2 * bytes->shape[1]};
}

}  // namespace

Module from_modelopt_nvfp4(const Source& source) {
  return from_nvfp4(source, "weight", "weight_scale_2", Module::Global::kFactor);
}

Module from_compressed_nvfp4(const Source& source) {
  return from_nvfp4(source, "weight_packed", "weight_global_scale", Module::Global::kDivisor);
}

}  // namespace switchglu::importers
