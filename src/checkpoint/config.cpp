#include "checkpoint/config.h"

#include <utility>

#include "core/refuse.h"

namespace switchglu {
namespace {

std::optional<int> optional_integer(const Json& value) {
  return value ? std::optional(value.integer()) : std::nullopt;
}

DeclaredFormat read_format(const Json& entry) {
  const Json mode = entry["mode"];
  return {mode ? mode.string() : "affine", optional_integer(entry["group_size"]),
          optional_integer(entry["bits"])};
}

}  // namespace

Config Config::of_model(Json root, Json quantizer) {
  Config config(std::move(root));
  config.quantizer_ = std::move(quantizer);
  config.is_of_files_ = true;
  return config;
}

Config Config::of_layer(Json metadata) {
  Config config;
  config.metadata_ = std::move(metadata);
  config.is_of_files_ = true;
  return config;
}

Config Config::with(const LoadOptions& options) const {
  Config config = *this;
  config.given_interleaved_ = options.interleaved;
  if (!options.quantization_config) return config;
  const Json given = Json::parse(*options.quantization_config, "quantization_config");
  // ModelOpt's own file has its settings one level down.
  const Json settings = given["quantization"] ? given["quantization"] : given;
  const bool is_mlx = settings["bits"] || settings["group_size"] || settings["mode"];
  if (!settings.is_empty() && !is_mlx && !Scheme::is_stated(settings, {})) {
    settings.reject("one with a quant_method, or with MLX's bits, group_size or mode");
  }
  config.given_quantization_ = settings.is_empty() ? Json() : settings;
  config.quantizer_ = {};
  return config;
}

Scheme Config::scheme() const {
  Scheme scheme = Scheme::read(quantization(), quantizer_);
  if (given_quantization_) scheme.allow_repeated_scales();
  return scheme;
}

bool Config::is_interleaved(std::string_view gate_up, bool has_bias) const {
  if (given_interleaved_) return *given_interleaved_;
  using enum ExpertTraits::GateUpOrder;
  const ExpertTraits::GateUpOrder order = family().experts.gate_up_order;
  if (order == kUnknown && (has_bias || (is_of_files_ && model_type().empty()))) {
    refuse(
        "{} holds both gate and up, in an order that is not known{}: say whether it is interleaved",
        gate_up, is_of_files_ ? fmt::format(" for the model_type '{}'", model_type()) : "");
  }
  return order == kInterleaved;
}

Json Config::quantization() const {
  if (given_quantization_) return *given_quantization_;
  return find({"quantization", "quantization_config", "compression_config"});
}

DeclaredFormat Config::stated_format(std::span<const std::string> names) const {
  if (Scheme::is_stated(quantization(), quantizer_)) return {};
  const Json defaults = quantization();
  if (!defaults) {
    const Json mode = metadata_["mode"];
    return {mode ? std::optional(mode.string()) : std::nullopt,
            metadata_["group_size"].spelled<int>(), metadata_["bits"].spelled<int>()};
  }
  for (const std::string& name : names) {
    const Json entry = defaults[name];
    if (!entry) continue;
    const std::optional<bool> is_quantized = entry.boolean();
    if (!is_quantized) return read_format(entry);
    if (!*is_quantized) return {.mode = "none"};
  }
  return read_format(defaults);
}

DeclaredFormat Config::format(std::span<const std::string> names,
                              const LoadOptions& options) const {
  const DeclaredFormat stated = stated_format(names);
  return {options.mode ? options.mode : stated.mode,
          options.group_size ? options.group_size : stated.group_size,
          options.bits ? options.bits : stated.bits};
}

}  // namespace switchglu
