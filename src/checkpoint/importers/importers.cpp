#include "checkpoint/importers/importers.h"

#include <algorithm>

#include "core/refuse.h"

namespace switchglu::importers {
namespace {

/// Unquantized modules too.
Module from_mlx(const Source& source) {
  source.allow_only("an MLX", {"weight", "scales", "biases", "global_scale"});
  Module module{source.find("weight"), source.find("scales"), source.find("biases"),
                source.find("bias"), source.find("global_scale")};
  if (!module.weight) refuse("{} is missing", module.weight.name);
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

struct Importer {
  std::string_view marker;
  Module (*import)(const Source&);
};

/// The first whose marker a module has is the one.
constexpr std::array kImporters{
    Importer{"qweight", from_gptq_or_awq},
    Importer{"weight_global_scale", from_compressed_nvfp4},
    Importer{"weight_packed", from_pack_quantized},
    Importer{"weight_scale_2", from_modelopt_nvfp4},
    Importer{"weight_scale_inv", from_fp8},
    Importer{"weight_scale", from_fp8},
    Importer{"scales", from_mlx},
};

}  // namespace

bool marks_quantized(std::string_view tensor) {
  return tensor.ends_with("_proj_scales") || tensor.ends_with("_proj_scale_inv") ||
         std::ranges::count(kImporters, tensor.substr(tensor.rfind('.') + 1), &Importer::marker) >
             0;
}

Module import_module(const Source& source) {
  for (const auto& [marker, import] : kImporters) {
    if (source.find(marker)) return import(source);
  }
  return from_mlx(source);
}

}  // namespace switchglu::importers
