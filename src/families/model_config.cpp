#include "families/model_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/refuse.h"
#include "ops/activation.h"

namespace switchglu {

namespace {

using Kind = Activation::Kind;

constexpr std::string_view kOverride = "or an activation chosen by the caller";

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

/// Families name their keys freely, so this goes by the words that they use for such a setting.
bool bounds_an_activation(std::string_view key) {
  return !key.starts_with("layernorm_") &&
         contains_any(key, {"glu", "mlp", "moe", "ffn", "expert", "activation", "_act_"}) &&
         (contains_any(key, {"limit", "clamp", "clip", "softcap", "soft_cap", "glu_alpha"}) ||
          key.ends_with("_beta"));
}

std::optional<std::size_t> layer_index(std::string_view module) {
  constexpr std::string_view kLayers = "layers.";
  const std::size_t at = module.find(kLayers);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = module.substr(at + kLayers.size());
  return parse_number<std::size_t>(rest.substr(0, rest.find('.')));
}

/// Refuses a clamp or a cap on the activation of `module`. A list has an entry for each layer.
void check_unbounded(const Json& level, std::string_view module) {
  if (!level) return;
  for (const auto& [key, value] : level.members()) {
    if (!bounds_an_activation(key)) continue;
    std::vector<Json> entries = value.is_list() ? value.elements() : std::vector{value};
    if (const auto layer = layer_index(module);
        value.is_list() && layer && *layer < entries.size()) {
      entries = {entries[*layer]};
    }
    for (const Json& entry : entries) {
      if (entry.is_empty()) continue;
      entry.reject(fmt::format("none, since this family's clamp is not known, {}", kOverride));
    }
  }
}

Kind read_hidden_act(const Json& value) {
  const std::string name = value.string();
  if (name == "silu" || name == "swish" || name == "swiglu") return Kind::kSwiGLU;
  // Plain "gelu" is the form with erf, which differs from these by up to 5e-4.
  if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") return Kind::kGeGLU;
  if (name == "relu2") return Kind::kRelu2;
  value.reject(fmt::format("silu, gelu_pytorch_tanh or relu2, {}", kOverride));
}

float read_parameter(std::optional<float> chosen, const Json& metadata, const Json& model,
                     float fallback) {
  if (chosen) return *chosen;
  if (const auto number = metadata.spelled<float>()) return *number;
  return model ? static_cast<float>(model.number()) : fallback;
}

bool is_group_limited(const Json& method) {
  const std::string name = method ? method.string() : "greedy";
  if (name != "greedy" && name != "group_limited_greedy") {
    method.reject("greedy or group_limited_greedy");
  }
  return name != "greedy";
}

std::optional<int> optional_integer(const Json& value) {
  return value ? std::optional(value.integer()) : std::nullopt;
}

}  // namespace

ModelConfig::ModelConfig(Json root) : model_(std::move(root)) {
  for (const Json& text : {model_["text_config"], model_["llm_config"], model_["language_config"],
                           model_["thinker_config"]["text_config"]}) {
    if (!text_) text_ = text;
  }
}

Json ModelConfig::find(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Json value = text_[key]) return value;
    if (Json value = model_[key]) return value;
  }
  // Absent, but with a name for a refusal.
  const Json text = text_[*keys.begin()];
  return text.is_null() ? text : model_[*keys.begin()];
}

std::string ModelConfig::model_type() const {
  const Json type = find({"model_type"});
  if (!type) {
    const auto has_key = [&](const std::string& key) { return static_cast<bool>(model_[key]); };
    const auto known = std::ranges::find_if(families(), [&](const Family& each) {
      return !each.telltale_keys.empty() && std::ranges::all_of(each.telltale_keys, has_key);
    });
    return known == families().end() ? "" : std::string(known->name);
  }
  std::string name = type.string();
  if (constexpr std::string_view kText = "_text"; name.ends_with(kText)) {
    name.resize(name.size() - kText.size());
  }
  return name;
}

bool ModelConfig::ties_embeddings() const {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return model_[kKey].flag(false) || setting({kKey}).flag(false);
}

Json ModelConfig::default_of(std::string_view key) const {
  constexpr const char* kSource = "the family's defaults";
  if (const auto& decoder = family().decoder) {
    if (Json value = Json::parse(decoder->attention_defaults, kSource)[key]) return value;
  }
  return Json::parse(family().defaults, kSource)[key];
}

Json ModelConfig::setting(std::initializer_list<std::string_view> keys) const {
  Json stated = find(keys);
  if (stated) return stated;
  for (const std::string_view key : keys) {
    if (Json usual = default_of(key)) return usual;
  }
  return stated;
}

Json ModelConfig::find_or_default(std::string_view key) const {
  const Json value = find({key});
  return value || value.is_null() ? value : default_of(key);
}

const Family& ModelConfig::family_with(bool (*has)(const Family&),
                                       std::string_view otherwise) const {
  if (has(family())) return family();
  std::vector<std::string_view> names;
  for (const Family& each : families()) {
    if (has(each)) names.push_back(each.name);
  }
  const std::string expected = fmt::format("one of {}{}", fmt::join(names, ", "), otherwise);
  if (const Json type = find({"model_type"})) type.reject(expected);
  refuse("the checkpoint has no config.json with a model_type: expected {}", expected);
}

bool ModelConfig::has_bias(std::string_view module) const {
  const TensorMap& tensors = family().tensors;
  const auto is_among = [&](const Names& names) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return module.ends_with(name); });
  };
  return is_among(tensors.biased) || std::ranges::any_of(tensors.biased_if, [&](const auto& entry) {
           return is_among(entry.second) && find_or_default(entry.first).flag(false);
         });
}

bool ModelConfig::has_shared(std::string_view module) const {
  return std::ranges::count(family().tensors.modules, module) > 0 &&
         !find({"shared_expert_intermediate_size", "n_shared_experts"}).is_empty();
}

std::optional<int> ModelConfig::experts() const {
  return optional_integer(
      find({family().tensors.experts_key, "num_experts", "num_local_experts", "n_routed_experts"}));
}

std::optional<int> ModelConfig::top_k() const {
  return optional_integer(find(
      {family().tensors.top_k_key, "num_experts_per_tok", "experts_per_token", "top_k_experts"}));
}

Kind ModelConfig::stated_activation(std::string_view name) const {
  const ExpertTraits& traits = family().experts;
  if (traits.activation) return *traits.activation;
  if (!traits.unsupported.empty()) {
    refuse("the experts of the model_type {} {}, which is not supported", model_type(),
           traits.unsupported);
  }
  check_unbounded(text_, name);
  check_unbounded(model_, name);

  const Json stated =
      setting({"moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act"});
  if (stated) return read_hidden_act(stated);
  return contains_any(model_type(), {"gemma"}) ? Kind::kGeGLU : Kind::kSwiGLU;
}

Activation ModelConfig::activation(const LoadOptions& options, const Json& metadata,
                                   std::string_view name) const {
  std::optional<Kind> chosen = options.activation;
  if (const Json stated = metadata["activation"]; !chosen && stated)
    chosen = Activation::parse(stated.string());
  Activation activation{.kind = chosen ? *chosen : stated_activation(name)};
  const std::string_view kind = to_string(activation.kind);
  if (has_alpha(activation.kind)) {
    activation.alpha = read_parameter(options.swiglu_alpha, metadata["alpha"],
                                      setting({"swiglu_alpha"}), activation.alpha);
  } else if (options.swiglu_alpha) {
    refuse("swiglu_alpha belongs to clipped_swiglu, but the activation is {}", kind);
  }
  if (has_limit(activation.kind)) {
    activation.limit = read_parameter(options.swiglu_limit, metadata["limit"],
                                      setting({"swiglu_limit"}), activation.limit);
  } else if (options.swiglu_limit) {
    refuse("swiglu_limit belongs to clipped_swiglu and clamped_swiglu, but the activation is {}",
           kind);
  }
  check_activation(activation);
  return activation;
}

RoutingRule ModelConfig::routing_rule() const {
  const Family& known = family_with([](const Family& each) { return each.router.has_value(); },
                                    ", or a routing rule given by the caller");
  const RouterTraits traits = known.router.value_or(RouterTraits{});
  RoutingRule rule = traits.rule;
  const std::string& key = known.tensors.top_k_key;
  const std::optional<int> chosen = top_k() ? top_k() : optional_integer(default_of(key));
  if (!chosen) refuse("config.json has no {}: give the routing rule", key);
  rule.top_k = *chosen;

  // Where a key contradicts the code, other engines differ over which wins.
  if (const Json norm = setting({"norm_topk_prob"})) {
    if (traits.reads_norm_topk_prob) rule.normalize = norm.flag(false);
    if (rule.normalize != norm.flag(false)) {
      norm.reject(fmt::format("{} for {}, or a routing rule given by the caller", rule.normalize,
                              known.name));
    }
  }
  if (const Json scoring = setting({"scoring_func"})) {
    std::string expected(to_string(rule.scoring));
    std::erase(expected, '_');
    if (scoring.string() != expected) {
      scoring.reject(expected + ", or a routing rule given by the caller");
    }
  }
  if (const Json scale = setting({"routed_scaling_factor"}); scale && traits.reads_scaling_factor) {
    rule.scale = static_cast<float>(scale.number());
  }
  if (traits.reads_groups ||
      (traits.reads_topk_method && is_group_limited(setting({"topk_method"})))) {
    if (const Json groups = setting({"n_group"})) rule.groups = groups.integer();
    if (const Json best = setting({"topk_group"})) rule.top_groups = best.integer();
  }
  return rule;
}

}  // namespace switchglu
