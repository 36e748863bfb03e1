#include "checkpoint/importers/importers.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {
namespace {

/// Refuses rows of `order` that are not permutations.
std::vector<std::int32_t> read_column_order(const Part& order, int rank) {
  require(order, {DType::kInt32}, std::max(rank, 1));
  std::vector<std::int32_t> columns(order->shape.elements());
  std::memcpy(columns.data(), order->data, order->bytes());
  const std::int64_t length = order->shape[-1];
  for (auto row = columns.begin(); row != columns.end(); row += length) {
    std::vector<std::int32_t> sorted(row, row + length);
    std::ranges::sort(sorted);
    if (!std::ranges::equal(sorted, std::views::iota(std::int64_t{0}, length))) {
      refuse("{} is not a permutation of {} columns", order.name, length);
    }
  }
  return columns;
}

/// Unquantized modules too, and what `unpack` adds to MLX's layout.
Module from_mlx(const Source& source) {
  source.allow_only(
      "an MLX", {"weight", "scales", "biases", "global_scale", "global_factor", "column_order"});
  Module module{source.find("weight"), source.find("scales"), source.find("biases"),
                source.find("bias"), source.find("global_scale")};
  if (!module.weight) refuse("{} is missing", module.weight.name);
  const int rank = module.weight->shape.rank();
  if (const Part factor = source.find("global_factor")) {
    if (module.global_scale) refuse("{} is there beside {}", factor.name, module.global_scale.name);
    module.global_scale = factor;
    module.global = Module::Global::kFactor;
  }
  if (const Part order = source.find("column_order")) {
    module.column_order = read_column_order(order, rank - 1);
    module.columns = order->shape[-1];
  }
  if (module.scales && module.weight->dtype == DType::kE4M3 && rank > 0 &&
      is_float(module.scales->dtype)) {
    module.weight = as_words(module.weight);
    module.mode = Fp8::kMode;
  }
  return module;
}

Module from_gptq_or_awq(const Source& source) {
  if (source.scheme.packing == Scheme::Packing::kUnknown) {
    refuse(
        "{} is GPTQ's or AWQ's, and only a quant_method in config.json tells which: load the "
        "checkpoint's folder",
        source.find("qweight").name);
  }
  return source.scheme.packing == Scheme::Packing::kAwq ? from_awq(source) : from_gptq(source);
}

/// Many schemes share these names, so the types of the codes and of the scales tell them apart.
Module from_scaled_weight(const Source& source) {
  const bool is_packed = static_cast<bool>(source.find("weight_packed"));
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

/// The first whose marker a module has is the one.
constexpr std::array kImporters{
    Importer{"qweight", from_gptq_or_awq},
    Importer{"weight_global_scale", from_nvfp4},
    Importer{"weight_scale_2", from_nvfp4},
    Importer{"weight_packed", from_scaled_weight},
    Importer{"weight_scale_inv", from_scaled_weight},
    Importer{"weight_scale", from_scaled_weight},
    Importer{"scales", from_mlx},
};

/// DeepSeek-V4's `scale` is no marker by itself, since other families' norms and routers have one.
bool has_scaled_bytes(const Weights& weights, std::string_view module) {
  const Part weight = find_part(weights, join_name(module, "weight"));
  return weight && size_of(weight->dtype) == 1 && weights.contains(join_name(module, "scale"));
}

}  // namespace

bool marks_quantized(const Weights& weights, std::string_view tensor) {
  const std::size_t dot = tensor.rfind('.');
  return tensor.ends_with("_proj_scales") || tensor.ends_with("_proj_scale_inv") ||
         tensor.ends_with("_proj_weight_scale") ||
         std::ranges::count(kImporters, tensor.substr(dot + 1), &Importer::marker) > 0 ||
         (tensor.ends_with(".scale") && has_scaled_bytes(weights, tensor.substr(0, dot)));
}

Module import_module(const Source& source) {
  for (const auto& [marker, import] : kImporters) {
    if (source.find(marker)) return import(source);
  }
  return has_scaled_bytes(source.weights, source.name) ? from_scaled_weight(source)
                                                       : from_mlx(source);
}

}  // namespace switchglu::importers
