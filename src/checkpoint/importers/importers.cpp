// Which importer reads a module, and what the importers share.

#include "checkpoint/importers/importers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "checkpoint/importers/ggml.h"
#include "core/refuse.h"
#include "formats/codec_list.h"
#include "ops/backend.h"
#include "ops/operands.h"

namespace switchglu::importers {

namespace {

Module from_gptq_or_awq(const Source& source) {
  if (source.scheme.packing == Scheme::Packing::kUnknown) {
    refuse(
        "{} is GPTQ's or AWQ's, and only a quant_method in config.json tells which: load the "
        "checkpoint's folder, or give its quantization_config",
        source.find("qweight").name);
  }
  return source.scheme.packing == Scheme::Packing::kAwq ? from_awq(source) : from_gptq(source);
}

/// Many schemes share these names, so the types of the codes and of the scales tell them apart.
Module from_scaled_weight(const Source& source) {
  const bool is_packed = source.find("weight_packed") ||
                         (!source.find("weight") && !source.scheme.integer_bits.empty());
  const Part codes = source.find(is_packed ? "weight_packed" : "weight");
  const Part scales = source.find(source.scales_suffix());
  if (codes && scales && std::ranges::count(kBytes, codes->dtype) > 0) {
    if (scales->dtype == DType::kE4M3) return from_nvfp4(source);
    if (std::ranges::count(kExponents, scales->dtype) > 0) return from_mxfp4(source);
    if (!is_packed && !source.scheme.has_float_codes) return from_int8(source);
  }
  return is_packed ? from_pack_quantized(source) : from_fp8(source);
}

struct Importer {
  std::string_view marker;
  Module (*import)(const Source&);
};

/// A module goes to the first importer whose marker it has.
constexpr std::array kImporters{
    Importer{"qweight", from_gptq_or_awq},         Importer{"qzeros", from_gptq_or_awq},
    Importer{"weight_global_scale", from_nvfp4},   Importer{"weight_scale_2", from_nvfp4},
    Importer{"weight_packed", from_scaled_weight}, Importer{"weight_scale_inv", from_scaled_weight},
    Importer{"weight_scale", from_scaled_weight},  Importer{"scales", from_mlx},
};

/// DeepSeek-V4's `scale` is no marker by itself, since other families' norms and routers have one.
bool has_scaled_bytes(const Weights& weights, std::string_view module) {
  const Part weight = find_part(weights, join_name(module, "weight"));
  return weight && size_of(weight->dtype) == 1 && weights.contains(join_name(module, "scale"));
}

decltype(Importer::import) importer_of(const Source& source) {
  if (!ggml_suffix(source).empty()) return from_ggml;
  if (named_codec(source) != nullptr) return from_named_scales;
  for (const auto& [marker, import] : kImporters) {
    if (source.find(marker)) return import;
  }
  return has_scaled_bytes(source.weights, source.name) ? from_scaled_weight : from_mlx;
}

}  // namespace

bool marks_quantized(const Weights& weights, std::string_view tensor) {
  const std::size_t dot = tensor.rfind('.');
  return tensor.ends_with("_proj_scales") || tensor.ends_with("_proj_scale_inv") ||
         tensor.ends_with("_proj_weight_scale") ||
         std::ranges::count(kImporters, tensor.substr(dot + 1), &Importer::marker) > 0 ||
         std::ranges::count(ggml::kTypes, tensor.substr(dot + 1), &ggml::Type::name) > 0 ||
         (tensor.ends_with("_scales") &&
          std::ranges::count(codecs(), tensor.substr(dot + 1), &CodecInfo::scales_suffix) > 0) ||
         (tensor.ends_with(".scale") && has_scaled_bytes(weights, tensor.substr(0, dot)));
}

Module import_module(const Source& source) {
  const auto import = importer_of(source);
  if (import == from_mlx && !source.scheme.encodings.empty() && !source.find("scales")) {
    if (const Part codes = source.find("weight"); codes && size_of(codes->dtype) == 1) {
      refuse("{} is {}, but its weight_scale or weight_scale_inv is missing", codes.name,
             to_string(codes->dtype));
    }
  }
  return import(source);
}

bool has_mlx_layout(const Source& source) { return importer_of(source) == from_mlx; }

Part find_part(const Weights& weights, std::string name) {
  const auto found = weights.find(name);
  if (found == weights.end()) return {std::move(name)};
  const TensorView& tensor = found->second;
  if (tensor.bytes() == 0) refuse("{} has shape {}, which is empty", name, to_string(tensor.shape));
  if (tensor.data == nullptr) refuse("{} has elements, but its data is null", name);
  return {std::move(name), tensor};
}

Rows Source::wanted_rows(const Part& weight, std::int64_t count) const {
  if (!half) return {count};
  if (count % 2 != 0)
    refuse("{} has {} rows: expected as many rows of gate as of up", weight.name, count);
  return half->rows(count / 2);
}

Part Source::find(std::string_view suffix) const {
  return find_part(weights, join_name(name, suffix));
}

std::string_view Source::first_of(std::initializer_list<std::string_view> suffixes) const {
  return *std::find_if(suffixes.begin(), suffixes.end() - 1,
                       [&](std::string_view suffix) { return static_cast<bool>(find(suffix)); });
}

void Source::allow_only(std::string_view format,
                        std::initializer_list<std::string_view> suffixes) const {
  for (const auto& [tensor, view] : entries_under(weights, name)) {
    const std::string_view suffix =
        std::string_view(tensor).substr(name.empty() ? 0 : name.size() + 1);
    if (suffix != "bias" && !is_leftover(tensor) && std::ranges::count(suffixes, suffix) == 0) {
      refuse("{} is not part of {} module: expected {} or bias", tensor, format,
             fmt::join(suffixes, ", "));
    }
  }
}

Part require(Part part, std::initializer_list<DType> dtypes, int rank) {
  if (!part) refuse("{} is missing", part.name);
  if (std::ranges::count(dtypes, part->dtype) == 0 || part->shape.rank() != rank) {
    std::vector<std::string_view> names;
    for (const DType dtype : dtypes) names.push_back(to_string(dtype));
    refuse("{} is {} of shape {}: expected {} with {} dimensions", part.name,
           to_string(part->dtype), to_string(part->shape), fmt::join(names, " or "), rank);
  }
  return part;
}

void check_shape(const Part& part, const Shape& expected, const Part& model) {
  if (part && part->shape != expected) {
    refuse("{} has shape {}: expected {} to match {}", part.name, to_string(part->shape),
           to_string(expected), model.name);
  }
}

std::vector<std::byte> host_bytes(const Part& part) {
  return download<std::byte>(part->device, part->data, static_cast<std::int64_t>(part->bytes()));
}

bool is_filled_with(const Part& part, std::uint8_t byte) {
  return !part || std::ranges::all_of(host_bytes(part),
                                      [&](std::byte each) { return each == std::byte{byte}; });
}

void check_symmetric(const Part& zero_points) {
  if (!is_filled_with(zero_points, 0)) {
    refuse("{} is not all zeros, but floating-point codes have no zero point", zero_points.name);
  }
}

std::int64_t solve_block(std::int64_t extent, std::int64_t count, std::span<const int> declared,
                         const Part& scales, const Part& weight) {
  if (count == 1) return extent;
  if (count == extent) return 1;
  std::set<std::int64_t> sizes(declared.begin(), declared.end());
  // An even split is no proof, since the last block may be short.
  if (constexpr int kUsual = 128; sizes.empty()) sizes = {kUsual, extent / count};
  const std::string listed = fmt::to_string(fmt::join(sizes, " or "));
  std::erase_if(sizes, [&](std::int64_t size) {
    const bool is_guess = declared.empty() && size == extent / count;
    return is_guess ? size * count != extent : ceil_div(extent, size) != count;
  });
  if (sizes.size() != 1) {
    refuse("{} has {} scales for {} of {}'s rows or columns: expected blocks of {}{}", scales.name,
           count, extent, weight.name, listed,
           sizes.empty() ? "" : ", but more than one of those fits");
  }
  return *sizes.begin();
}

Format format_for(const Part& weight, std::string_view mode, int bits, std::int64_t group_size,
                  DType scale_type) {
  try {
    return make_format(mode, bits, count_of(weight.name, group_size, "columns in a group"),
                       scale_type);
  } catch (const InvalidInput& error) {
    refuse("{} has {} bits in groups of {}, but {}", weight.name, bits, group_size, error.what());
  }
}

int group_size_for(std::int64_t columns, std::int64_t block, const Part& scales) {
  static_assert(Fp8::kGroupSizes == Affine<4>::kGroupSizes);
  const auto size = static_cast<int>(std::gcd(std::gcd(columns, block), Fp8::kGroupSizes.back()));
  if (size < Fp8::kGroupSizes.front()) {
    refuse("{} has groups of {} in rows of {}: expected multiples of {}", scales.name, block,
           columns, Fp8::kGroupSizes.front());
  }
  return size;
}

Part convert_scales(const Part& scales, Shape rows, std::int64_t columns, ConvertScales op,
                    std::int64_t matrix_stride) {
  op.extent = {rows[-1], columns / op.group_size};
  op.from_type = scales->dtype;
  rows.push_back(op.extent.columns);
  return {scales.name, TensorView{nullptr, op.to_type, rows, scales->device},
          [op, matrix_stride, view = *scales](std::int64_t matrix, std::byte* to) {
            ConvertScales own = op;
            own.from = static_cast<const std::byte*>(element_at(view, matrix * matrix_stride));
            own.to = to;
            convert(view.device, own);
          }};
}

}  // namespace switchglu::importers
