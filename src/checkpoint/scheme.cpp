#include "checkpoint/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

namespace switchglu {
namespace {

using Names = std::initializer_list<std::string_view>;
using Packing = Scheme::Packing;

/// The one of `names` that `value` is in any case of letters, or the first if it is absent.
std::string_view one_of(const Json& value, Names names) {
  if (!value) return *names.begin();
  const std::string text = value.string();
  const auto is_same = [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  };
  for (const std::string_view name : names) {
    if (std::ranges::equal(text, name, is_same)) return name;
  }
  value.reject(fmt::format("one that is supported: {}", fmt::join(names, ", ")));
}

struct Settings {
  Json config, companion;

  /// The first of `keys` that either has.
  [[nodiscard]] Json find(Names keys) const {
    for (const Json* source : {&config, &companion}) {
      for (const std::string_view key : keys) {
        if (Json value = (*source)[key]) return value;
      }
    }
    return {};
  }
};

/// -1 means a whole row, which shapes tell by themselves.
void add_group_size(Scheme& scheme, const Json& size) {
  if (size && size.integer() > 0) scheme.block_columns.push_back(size.integer());
}

void add_block(Scheme& scheme, const Json& block) {
  if (!block) return;
  const std::vector<Json> sides = block.elements();
  if (sides.size() != 2 || sides[0].integer() < 1 || sides[1].integer() < 1) {
    block.reject("[rows, columns]");
  }
  scheme.block_rows.push_back(sides[0].integer());
  scheme.block_columns.push_back(sides[1].integer());
}

void read_gptq(Scheme& scheme, const Settings& settings) {
  const bool is_first =
      one_of(settings.find({"checkpoint_format", "format"}), {"gptq", "gptq_v2"}) == "gptq";
  scheme.packing = is_first ? Packing::kGptqV1 : Packing::kGptqV2;
  if (const Json marlin = settings.find({"is_marlin_format"}); marlin.flag(false)) {
    marlin.reject("false, since Marlin's layout is not supported");
  }
  if (const Json rotation = settings.find({"rotation"})) {
    rotation.reject("none, since rotated inputs are not supported");
  }
  scheme.is_symmetric = settings.find({"sym"}).flag(false);
  add_group_size(scheme, settings.find({"group_size"}));
  if (const Json overrides = settings.find({"dynamic"})) {
    for (const auto& [pattern, entry] : overrides.members()) {
      if (!entry || entry.boolean()) continue;
      scheme.is_symmetric &= entry["sym"].flag(true);
      add_group_size(scheme, entry["group_size"]);
    }
  }
}

void read_awq(Scheme& scheme, const Settings& settings) {
  for (const auto* key : {"version", "format", "checkpoint_format"}) {
    one_of(settings.find({key}), {"gemm"});
  }
  if (const Json backend = settings.find({"backend"}); backend && backend.string() == "llm-awq") {
    backend.reject("one that stores the gemm layout");
  }
  scheme.packing = Packing::kAwq;
  add_group_size(scheme, settings.find({"group_size", "q_group_size"}));
}

void read_compressed(Scheme& scheme, const Json& config) {
  const auto check_format = [](const Json& format) {
    one_of(format, {"pack-quantized", "nvfp4-pack-quantized", "float-quantized", "mixed-precision",
                    "dense"});
  };
  check_format(config["format"]);
  one_of(config["sparsity_config"]["format"], {"dense"});
  if (const Json groups = config["transform_config"]["config_groups"];
      groups && !groups.members().empty()) {
    groups.reject("none, since transformed inputs are not supported");
  }
  if (!config["config_groups"]) return;
  bool has_symmetric = false;
  for (const auto& [name, group] : config["config_groups"].members()) {
    const bool is_preset = group.is_list();  // of targets alone
    has_symmetric |= is_preset || group["weights"]["symmetric"].flag(true);
    scheme.needs_zero_points = !has_symmetric;
    if (is_preset) continue;
    check_format(group["format"]);
    add_group_size(scheme, group["weights"]["group_size"]);
    add_block(scheme, group["weights"]["block_structure"]);
  }
}

/// Older quantizers' own files do not name them.
std::string_view method_of(const Settings& settings) {
  if (const Json method = settings.find({"quant_method"})) {
    return one_of(method, {"awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4"});
  }
  if (settings.find({"quant_algo"})) return "modelopt";
  if (settings.find({"w_bit"})) return "awq";
  return settings.find({"desc_act", "sym"}) ? "gptq" : "";
}

}  // namespace

Scheme Scheme::read(const Json& config, const Json& companion) {
  // A converted checkpoint may have kept the file of the one that it came from.
  const bool is_mlx = config && method_of({config, {}}).empty();
  const Settings settings{config, is_mlx ? Json() : companion};
  const std::string_view method = method_of(settings);

  Scheme scheme;
  scheme.is_stated = !method.empty();
  if (method == "gptq") read_gptq(scheme, settings);
  if (method == "awq") read_awq(scheme, settings);
  if (method == "compressed-tensors") read_compressed(scheme, config);
  if (method == "fp8") add_block(scheme, config["weight_block_size"]);
  if (method == "modelopt") {
    one_of(settings.find({"quant_algo"}), {"NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION"});
  }
  return scheme;
}

}  // namespace switchglu
