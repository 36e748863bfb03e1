// Codes that are small floats, with N rows and K columns.
//
// FP8 and MXFP8. Whichever its name, the scale multiplies, unless the configuration is GPTQModel's.
//     weight                                    [N, K]   E4M3
//     weight_scale_inv, weight_scale or scale   one for each block, for each row, or for all
//
// MXFP4 and NVFP4. Their writers differ in names, and in what NVFP4's global scale means.
//     ModelOpt         compressed-tensors
//     weight           weight_packed         [N, K / 2]    bytes, with the low nibble first
//     weight_scale     weight_scale          [N, K / 32]   E8M0 for MXFP4, or
//                                            [N, K / 16]   E4M3 for NVFP4
//     weight_scale_2   weight_global_scale   NVFP4's one factor, or its one divisor
//
// DeepSeek-V4's MXFP4 has int8 bytes, and calls its scales `scale` or `weight_scale_inv`.

#include <array>
#include <span>
#include <utility>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {

namespace {

/// Returns how many scales there are along each of a matrix's two axes, as it is stored.
std::array<std::int64_t, 2> grid_of(const Part& scales, const Part& weight, bool is_transposed) {
  if (scales->shape.elements() == 1) return {1, 1};
  const bool is_stack = weight->shape.rank() == 3;
  const auto extents = std::span(scales->shape).subspan(is_stack ? 1 : 0);
  const std::int64_t rows = weight->shape[is_transposed ? -1 : -2];
  if (!is_stack || scales->shape[0] == weight->shape[0]) {
    if (extents.empty()) return {1, 1};
    if (extents.size() == 1 && (extents[0] == 1 || extents[0] == rows)) {
      return {is_transposed ? 1 : extents[0], is_transposed ? extents[0] : 1};
    }
    if (extents.size() == 2) return {extents[0], extents[1]};
    // ModelOpt keeps the axes that it reduced.
    if (extents.size() == 4 && extents[1] == 1 && extents[3] == 1) return {extents[0], extents[2]};
  }
  refuse("{} has shape {}: expected a scale for each block, row or matrix of {}, of shape {}",
         scales.name, to_string(scales->shape), weight.name, to_string(weight->shape));
}

}  // namespace

void set_fp8_scales(Module& module, Part scales, const Part& weight, const Rows& rows,
                    bool is_transposed, const Scheme& scheme) {
  if (scales && scales->dtype == DType::kUInt8)
    scales.tensor = TensorView{scales->data, DType::kE8M0, scales->shape, scales->device};
  require(scales, {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE8M0},
          scales ? scales->shape.rank() : 0);
  const auto [outer, inner] = grid_of(scales, weight, is_transposed);
  ConvertScales op{
      .block_rows = solve_block(weight->shape[-2], outer, scheme.block_rows, scales, weight),
      .block_columns = solve_block(weight->shape[-1], inner, scheme.block_columns, scales, weight),
      .row_stride = inner,
      .column_stride = 1,
      .first_row = rows.first,
      .row_step = rows.step,
      .inverts = scheme.scales_divide};
  if (is_transposed) {
    std::swap(op.block_rows, op.block_columns);
    std::swap(op.row_stride, op.column_stride);
  }
  const std::int64_t columns = weight->shape[is_transposed ? -2 : -1];
  const bool is_stack = weight->shape.rank() == 3;
  op.group_size = group_size_for(columns, op.block_columns, scales);
  module.columns = columns;
  const bool is_microscaled = scales->dtype == DType::kE8M0 && !op.inverts && !is_stack &&
                              scales->shape.rank() == 2 && op.block_rows == 1 &&
                              op.block_columns == Mxfp8::kGroupSizes.front();
  module.format =
      make_format(is_microscaled ? Mxfp8::kMode : Fp8::kMode, 0, op.group_size, DType::kFloat32);
  module.scales =
      is_microscaled
          ? scales
          : convert_scales(scales,
                           is_stack ? Shape{weight->shape[0], rows.count} : Shape{rows.count},
                           columns, op, scales->shape.elements() == 1 ? 0 : outer * inner);
}

Module from_fp8(const Source& source) {
  source.allow_only("an FP8", {"weight", source.scales_suffix(), "weight_zero_point"});
  check_symmetric(source.find("weight_zero_point"));
  const Part codes = require(source.find("weight"), {DType::kE4M3}, 2);
  Module module{.weight = codes, .bias = source.find("bias")};
  set_fp8_scales(module, source.find(source.scales_suffix()), codes,
                 source.wanted_rows(codes, codes->shape[0]), false, source.scheme);
  return module;
}

Module from_mxfp4(const Source& source) {
  const std::string_view codes = source.first_of({"weight_packed", "weight"});
  source.allow_only("an MXFP4", {codes, source.scales_suffix(), "weight_zero_point"});
  check_symmetric(source.find("weight_zero_point"));
  const Part bytes = require(source.find(codes), kBytes, 2);
  return {.weight = bytes,
          .scales = require(source.find(source.scales_suffix()), kExponents, 2),
          .bias = source.find("bias"),
          .format = make_format(Mxfp4::kMode, 0, 0, DType::kE8M0),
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
  return {.weight = bytes,
          .scales = require(source.find("weight_scale"), {DType::kE4M3}, 2),
          .bias = source.find("bias"),
          .global_scale = global_scale,
          .global = is_modelopt ? Module::Global::kFactor : Module::Global::kDivisor,
          .format = make_format(Nvfp4::kMode, 0, 0, DType::kE4M3),
          .columns = 2 * bytes->shape[1]};
}

}  // namespace switchglu::importers
