#include "checkpoint/config.h"

#include <cmath>
#include <utility>

#include "core/parse.h"
#include "core/refuse.h"
#include "formats/activate.h"

namespace switchglu {
namespace {

using Kind = Activation::Kind;

std::optional<int> optional_integer(const Json& value) {
  return value ? std::optional(value.integer()) : std::nullopt;
}

/// Metadata holds its numbers in strings.
template <class Number>
std::optional<Number> spelled(const Json& value) {
  if (!value) return std::nullopt;
  const auto number = parse_number<Number>(value.string());
  if (!number) value.reject("a number");
  return number;
}

DeclaredFormat read_format(const Json& entry) {
  const Json mode = entry["mode"];
  return {mode ? mode.string() : "affine", optional_integer(entry["group_size"]),
          optional_integer(entry["bits"])};
}

Kind read_hidden_act(const Json& value) {
  const std::string name = value.string();
  if (name == "silu" || name == "swish" || name == "swiglu") return Kind::kSwiGLU;
  // Plain "gelu" is the form with erf, which differs from these by up to 5e-4.
  if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") return Kind::kGeGLU;
  value.reject("silu or gelu_pytorch_tanh, or an activation chosen by the caller");
}

float read_parameter(std::optional<float> chosen, const Json& metadata, const Json& model,
                     float fallback) {
  if (chosen) return *chosen;
  if (const auto number = spelled<float>(metadata)) return *number;
  return model ? static_cast<float>(model.number()) : fallback;
}

}  // namespace

Config Config::of_model(Json root, Json quantizer) {
  Config config;
  config.model_ = std::move(root);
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
    if (Json value = model_["text_config"][key]) return value;
    if (Json value = model_[key]) return value;
  }
  // Absent, but with a name for a refusal.
  const Json text = model_["text_config"][*keys.begin()];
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
  return model_[kKey].flag(false) || model_["text_config"][kKey].flag(false);
}

Json Config::quantization() const { return find({"quantization", "quantization_config"}); }

DeclaredFormat Config::stated_format(std::span<const std::string> names) const {
  if (scheme().is_stated) return {};
  const Json defaults = quantization();
  if (!defaults) {
    const Json mode = metadata_["mode"];
    return {mode ? std::optional(mode.string()) : std::nullopt,
            spelled<int>(metadata_["group_size"]), spelled<int>(metadata_["bits"])};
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

Kind Config::stated_activation() const {
  if (const Json name = metadata_["activation"]) return Activation::parse(name.string());

  const std::string family = this->family();
  // Their hidden_act says silu: the clamps are in the models' code.
  if (family == "gpt_oss") return Kind::kClippedSwiGLU;
  if (family == "deepseek_v4") return Kind::kClampedSwiGLU;
  if (const Json limit = find({"swiglu_limit", "swiglu_limits"})) {
    limit.reject("no clamp but gpt_oss's or deepseek_v4's, or an activation chosen by the caller");
  }

  if (const Json name = find({"hidden_activation", "hidden_act"})) return read_hidden_act(name);
  return family.starts_with("gemma") ? Kind::kGeGLU : Kind::kSwiGLU;
}

Activation Config::activation(const LoadOptions& options) const {
  Activation activation{.kind = options.activation ? *options.activation : stated_activation()};
  const std::string_view name = to_string(activation.kind);
  if (has_alpha(activation.kind)) {
    activation.alpha = read_parameter(options.swiglu_alpha, metadata_["alpha"],
                                      find({"swiglu_alpha"}), activation.alpha);
  } else if (options.swiglu_alpha) {
    refuse("swiglu_alpha belongs to clipped_swiglu, but the activation is {}", name);
  }
  if (has_limit(activation.kind)) {
    activation.limit = read_parameter(options.swiglu_limit, metadata_["limit"],
                                      find({"swiglu_limit"}), activation.limit);
  } else if (options.swiglu_limit) {
    refuse("swiglu_limit belongs to clipped_swiglu and clamped_swiglu, but the activation is {}",
           name);
  }
  check_activation(activation);
  return activation;
}

std::optional<int> Config::experts() const {
  return optional_integer(find({"num_experts", "num_local_experts", "n_routed_experts"}));
}

std::optional<int> Config::top_k() const {
  return optional_integer(find({"num_experts_per_tok", "experts_per_token", "top_k_experts"}));
}

}  // namespace switchglu
