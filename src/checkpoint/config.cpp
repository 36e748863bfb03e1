#include "checkpoint/config.h"

#include <utility>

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
  return config;
}

Config Config::of_layer(Json metadata) {
  Config config;
  config.metadata_ = std::move(metadata);
  return config;
}

Json Config::quantization() const {
  return find({"quantization", "quantization_config", "compression_config"});
}

DeclaredFormat Config::stated_format(std::span<const std::string> names) const {
  if (scheme().is_stated) return {};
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
