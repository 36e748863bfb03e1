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
  Config config;
  config.model_ = std::move(root);
  const Json& model = config.model_;
  for (const Json& text : {model["text_config"], model["llm_config"], model["language_config"],
                           model["thinker_config"]["text_config"]}) {
    if (!config.text_) config.text_ = text;
  }
  config.quantizer_ = std::move(quantizer);
  return config;
}

Config Config::of_layer(Json metadata) {
  Config config;
  config.metadata_ = std::move(metadata);
  return config;
}

Json Config::find(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Json value = text_[key]) return value;
    if (Json value = model_[key]) return value;
  }
  // Absent, but with a name for a refusal.
  const Json text = text_[*keys.begin()];
  return text.is_null() ? text : model_[*keys.begin()];
}

std::string Config::family() const {
  const Json type = find({"model_type"});
  // OpenAI's own files have no type, but keys of their own.
  if (!type && model_["experts_per_token"] && model_["rope_ntk_alpha"]) return "gpt_oss";
  std::string name = type ? type.string() : "";
  if (constexpr std::string_view kText = "_text"; name.ends_with(kText)) {
    name.resize(name.size() - kText.size());
  }
  return name;
}

bool Config::ties_embeddings() const {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return model_[kKey].flag(false) || text_[kKey].flag(false);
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

std::optional<int> Config::experts() const {
  return optional_integer(find({"num_experts", "num_local_experts", "n_routed_experts"}));
}

std::optional<int> Config::top_k() const {
  return optional_integer(find({"num_experts_per_tok", "experts_per_token", "top_k_experts"}));
}

}  // namespace switchglu
