#include "checkpoint/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace switchglu {
namespace {

using Names = std::initializer_list<std::string_view>;
using Packing = Scheme::Packing;
using Kind = Scheme::Encoding::Kind;

/// The one of `names` that `value` is in any case of letters, or the first if it is absent.
std::string_view one_of(const Json& value, std::span<const std::string_view> names) {
  if (!value) return names.front();
  const std::string text = value.string();
  const auto is_same = [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  };
  for (const std::string_view name : names) {
    if (std::ranges::equal(text, name, is_same)) return name;
  }
  value.reject(fmt::format("one that is supported: {}", fmt::join(names, ", ")));
}

std::string_view one_of(const Json& value, Names names) { return one_of(value, std::span(names)); }

struct Settings {
  Json config, sidecar;

  /// The first of `keys` that either has.
  [[nodiscard]] Json find(Names keys) const {
    for (const Json* source : {&config, &sidecar}) {
      for (const std::string_view key : keys) {
        if (Json value = (*source)[key]) return value;
      }
    }
    return {};
  }
};

void add_block(Scheme& scheme, const Json& block) {
  if (!block) return;
  const std::vector<Json> sides = block.elements();
  if (sides.size() != 2 || sides[0].integer() < 1 || sides[1].integer() < 1) {
    block.reject("[rows, columns]");
  }
  scheme.block_rows.push_back(sides[0].integer());
  scheme.block_columns.push_back(sides[1].integer());
}

/// -1 or 0 means a whole row, which shapes tell by themselves. AutoRound's may be a block.
void add_group_size(Scheme& scheme, const Json& size) {
  if (size.is_list()) {
    add_block(scheme, size);
  } else if (size && size.integer() > 0) {
    scheme.block_columns.push_back(size.integer());
  }
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// These quantizers store weights that are right only for inputs that the model transforms, or
/// only together with a low-rank correction.
void check_no_transform(const Settings& settings) {
  for (const auto* key :
       {"rotation", "rotation_config", "spinquant_config", "hadamard_config", "adapter"}) {
    if (const Json value = settings.find({key}); !value.is_empty()) {
      value.reject("none, since rotated inputs and adapters are not supported");
    }
  }
}

/// Only AutoRound names a `data_type`, and it has floats too.
Kind kind_of(const Json& data_type) {
  const std::string name = data_type ? data_type.string() : "int";
  if (contains(name, "nv_fp")) return Kind::kNvfp4;
  if (contains(name, "mx_fp")) return contains(name, "8") ? Kind::kFp8 : Kind::kMxfp4;
  return contains(name, "fp") ? Kind::kFp8 : Kind::kGptqOrAwq;
}

/// `overrides` maps names or patterns of modules to their own settings.
void add_groups(Scheme& scheme, const Settings& settings, const Json& overrides) {
  const auto add = [&](const Json& entry) {
    const Settings own{entry, {}};
    const auto find = [&](Names keys) {
      return own.find(keys) ? own.find(keys) : settings.find(keys);
    };
    add_group_size(scheme, find({"group_size"}));
    // AutoRound gives 16 bits to a module that it leaves unquantized.
    const Json bits = find({"bits", "w_bit"});
    if (bits.is_number() && bits.number() >= 16) return;
    scheme.encodings.push_back(
        {kind_of(find({"data_type"})), bits, find({"group_size", "q_group_size"})});
  };
  scheme.is_symmetric = settings.find({"sym"}).flag(false);
  // With static groups, the columns are quantized in act-order but keep their groups.
  scheme.needs_g_idx =
      settings.find({"desc_act"}).flag(false) && !settings.find({"static_groups"}).flag(false);
  add({});
  if (!overrides) return;
  for (const auto& [pattern, entry] : overrides.members()) {
    if (!entry || entry.boolean()) continue;
    scheme.is_symmetric &= entry["sym"].flag(true);
    scheme.needs_g_idx &= entry["desc_act"].flag(true);
    add(entry);
  }
}

void read_gptq(Scheme& scheme, const Settings& settings) {
  const std::string_view format =
      one_of(settings.find({"checkpoint_format", "format"}), {"gptq", "gptq_v2", "gptq_p"});
  scheme.packing = format == "gptq_v2" ? Packing::kGptqV2 : Packing::kGptqV1;
  if (format == "gptq_p") scheme.packing = Packing::kGptqPlanar;
  if (const Json marlin = settings.find({"is_marlin_format"}); marlin.flag(false)) {
    marlin.reject("false, since Marlin's layout is not supported");
  }
  add_groups(scheme, settings, settings.find({"dynamic"}));
}

void read_awq(Scheme& scheme, const Settings& settings) {
  for (const auto* key : {"version", "format", "checkpoint_format"}) {
    one_of(settings.find({key}), {"gemm"});
  }
  if (const Json backend = settings.find({"backend"}); backend && backend.string() == "llm-awq") {
    backend.reject("one that stores the gemm layout");
  }
  if (const Json bits = settings.find({"bits", "w_bit"}); bits.is_number() && bits.number() != 4) {
    bits.reject("4");
  }
  scheme.packing = Packing::kAwq;
  add_groups(scheme, settings, settings.find({"dynamic"}));
  add_group_size(scheme, settings.find({"q_group_size"}));
}

/// AutoRound names the library whose layout it wrote. Its floats have compressed-tensors' names.
Packing auto_round_packing(const Json& format) {
  const std::string name = format ? format.string() : "auto";
  if (contains(name, "marlin")) format.reject("a layout other than Marlin's");
  if (contains(name, "awq")) return Packing::kAwq;
  if (contains(name, "gptqmodel")) return Packing::kGptqV2;
  if (contains(name, "gptq") || name == "auto") return Packing::kGptqV1;
  const bool is_own = name == "auto_round" || contains(name, "exllama") || contains(name, "triton");
  return is_own ? Packing::kGptqV2 : Packing::kUnknown;
}

/// The tensors of MXINT4 look like MXFP4's, and E5M3 scales like E8M0 ones.
void check_auto_round_type(const Json& type) {
  if (type && (contains(type.string(), "mx_int") || contains(type.string(), "e5m"))) {
    type.reject("integers, E4M3, MXFP4, MXFP8 or NVFP4");
  }
}

void read_auto_round(Scheme& scheme, const Settings& settings) {
  scheme.packing = auto_round_packing(settings.find({"packing_format", "backend"}));
  scheme.has_wide_streams = true;
  const Json overrides = settings.find({"extra_config"});
  add_groups(scheme, settings, overrides);
  add_block(scheme, settings.find({"weight_block_size"}));
  check_auto_round_type(settings.find({"packing_format"}));
  check_auto_round_type(settings.find({"data_type"}));
  if (!overrides) return;
  for (const auto& [name, entry] : overrides.members()) check_auto_round_type(entry["data_type"]);
}

void read_fp8(Scheme& scheme, const Settings& settings) {
  scheme.has_float_codes = true;
  add_block(scheme, settings.find({"weight_block_size"}));
  // Only GPTQModel writes these keys. It stores 448 / amax where all others store amax / 448.
  const Json semantics = settings.find({"weight_scale_semantics"});
  one_of(semantics, {"inverse"});
  scheme.scales_divide = semantics || settings.find({"weight_scale_method"});
  scheme.encodings = {{.kind = Kind::kFp8, .block = settings.find({"weight_block_size"})}};
}

void read_mxfp4(Scheme& scheme, const Settings& settings) {
  read_fp8(scheme, settings);
  scheme.encodings = {{Kind::kMxfp4}};
}

void read_modelopt(Scheme& scheme, const Settings& settings) {
  const std::string_view algorithm =
      one_of(settings.find({"quant_algo"}),
             {"NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "NVFP4_AWQ", "MXFP4", "W4A16_MXFP4",
              "W4A8_MXFP4_FP8", "MXFP8", "FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16",
              "W8A8_SQ_PER_CHANNEL", "MIXED_PRECISION"});
  scheme.has_float_codes = contains(algorithm, "FP");
  if (contains(algorithm, "FP4")) {
    scheme.encodings = {{contains(algorithm, "NV") ? Kind::kNvfp4 : Kind::kMxfp4}};
  } else if (algorithm.starts_with("W8")) {
    scheme.encodings = {{.kind = Kind::kIntegers, .usual_bits = 8}};
  } else {
    // FP8 takes fewer shapes than the NVFP4 beside it in mixed precision.
    scheme.encodings = {{Kind::kFp8}};
  }
}

/// A transform at these places has been folded into the weights. At any other it runs in the model.
void check_transforms_folded(const Json& groups) {
  if (!groups) return;
  for (const auto& [name, group] : groups.members()) {
    for (const Json& target : group["apply"].elements()) {
      const Json location = target["location"];
      if (location.string() == "weight_input" || location.string() == "weight_output") continue;
      location.reject("weight_input or weight_output, since transformed inputs are not supported");
    }
  }
}

void add_compressed_weights(Scheme& scheme, const Json& weights) {
  if (!weights) return;
  const Json bits = weights["num_bits"];
  const Json group_size = weights["group_size"];
  const Json block = weights["block_structure"];
  add_group_size(scheme, group_size);
  add_block(scheme, block);
  constexpr int kUsualBits = 8;
  const int width = bits.count(32, kUsualBits);
  Kind kind = Kind::kIntegers;
  if (one_of(weights["type"], {"int", "float"}) == "int") {
    scheme.integer_bits.insert(width);
  } else if (width == 4) {
    kind = group_size.is_number() && group_size.number() == 16 ? Kind::kNvfp4 : Kind::kMxfp4;
  } else {
    kind = width == 8 ? Kind::kFp8 : Kind::kUnknown;
  }
  scheme.encodings.push_back({kind, bits, block ? block : group_size, kUsualBits});
}

/// The other kinds of `actorder`, `weight` and `static`, leave each column in its group.
bool reorders_groups(const Json& actorder) {
  if (!actorder || actorder.boolean()) return actorder.flag(false);
  const std::string_view kind = one_of(actorder, {"group", "dynamic", "weight", "static"});
  return kind == "group" || kind == "dynamic";
}

void read_compressed(Scheme& scheme, const Settings& settings) {
  const auto check_format = [](const Json& format) {
    one_of(format,
           {"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
            "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"});
  };
  const Json& config = settings.config;
  check_format(config["format"]);
  one_of(config["sparsity_config"]["format"], {"dense"});
  check_transforms_folded(config["transform_config"]["config_groups"]);
  if (!config["config_groups"]) return;
  bool has_symmetric = false;
  bool has_natural_order = false;
  for (const auto& [name, group] : config["config_groups"].members()) {
    const bool is_preset = group.is_list();  // of targets alone
    has_symmetric |= is_preset || group["weights"]["symmetric"].flag(true);
    scheme.needs_zero_points = !has_symmetric;
    has_natural_order |= is_preset || !reorders_groups(group["weights"]["actorder"]);
    scheme.needs_g_idx = !has_natural_order;
    if (is_preset) {
      scheme.encodings.push_back({Kind::kUnknown, group});
      continue;
    }
    check_format(group["format"]);
    add_compressed_weights(scheme, group["weights"]);
  }
}

struct Method {
  std::string_view name;  ///< as `quant_method` has it
  void (*read)(Scheme&, const Settings&);
};

/// The names with a suffix are vLLM's for its kernels, which some published configurations carry.
constexpr std::array kMethods{
    Method{"auto-round", read_auto_round},
    Method{"auto_round", read_auto_round},
    Method{"intel/auto-round", read_auto_round},
    Method{"awq", read_awq},
    Method{"awq_marlin", read_awq},
    Method{"compressed-tensors", read_compressed},
    Method{"fbgemm_fp8", read_fp8},
    Method{"fp8", read_fp8},
    Method{"gptq", read_gptq},
    Method{"gptq_marlin", read_gptq},
    Method{"modelopt", read_modelopt},
    Method{"modelopt_fp4", read_modelopt},
    Method{"modelopt_fp8", read_modelopt},
    Method{"modelopt_mixed", read_modelopt},
    Method{"modelopt_mxfp8", read_modelopt},
    Method{"mxfp4", read_mxfp4},
    Method{"mxfp8", read_fp8},
};

/// Returns nothing for MLX's checkpoints. The files of older quantizers do not name them.
decltype(Method::read) reader_of(const Settings& settings) {
  if (const Json method = settings.find({"quant_method", "method"})) {
    std::array<std::string_view, kMethods.size()> names;
    std::ranges::transform(kMethods, names.begin(), &Method::name);
    return std::ranges::find(kMethods, one_of(method, std::span(names)), &Method::name)->read;
  }
  if (settings.find({"quant_algo"})) return read_modelopt;
  if (settings.find({"w_bit"})) return read_awq;
  return settings.find({"desc_act", "sym"}) ? read_gptq : nullptr;
}

/// A converted checkpoint may have kept the file of the one that it came from.
Settings settings_of(const Json& config, const Json& sidecar) {
  const bool is_mlx = config && reader_of({config, {}}) == nullptr;
  return {config, is_mlx ? Json() : sidecar};
}

}  // namespace

bool Scheme::is_stated(const Json& config, const Json& sidecar) {
  return reader_of(settings_of(config, sidecar)) != nullptr;
}

Scheme Scheme::read(const Json& config, const Json& sidecar) {
  const Settings settings = settings_of(config, sidecar);
  Scheme scheme;
  if (const auto read_method = reader_of(settings)) {
    check_no_transform(settings);
    read_method(scheme, settings);
  }
  return scheme;
}

void Scheme::allow_repeated_scales() {
  constexpr int kLeast = 16;
  for (std::vector<int>* sizes : {&block_rows, &block_columns}) {
    for (int size : std::set(sizes->begin(), sizes->end())) {
      while (size % 2 == 0 && size > kLeast) sizes->push_back(size /= 2);
    }
  }
}

std::array<int, 2> Scheme::Encoding::block_shape() const {
  Scheme own;
  add_group_size(own, block);
  return {own.block_rows.empty() ? 1 : own.block_rows[0],
          own.block_columns.empty() ? 0 : own.block_columns[0]};
}

}  // namespace switchglu
