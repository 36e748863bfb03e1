// Each family's activation, as its model code in transformers or mlx-lm has it.

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>

#include "checkpoint/config.h"
#include "core/parse.h"
#include "core/refuse.h"
#include "formats/activate.h"

namespace switchglu {
namespace {

using Kind = Activation::Kind;

constexpr std::string_view kOverride = "or an activation chosen by the caller";

/// Their `hidden_act` says silu or nothing, since the clamps are in the models' code.
struct ClampedFamily {
  std::string_view name;
  Kind kind;
};
constexpr std::array kClampedFamilies{
    ClampedFamily{"deepseek_v4", Kind::kClampedSwiGLU},
    ClampedFamily{"glm5_next", Kind::kClampedSwiGLU},
    ClampedFamily{"gpt_oss", Kind::kClippedSwiGLU},
    ClampedFamily{"hy_v4", Kind::kClampedSwiGLU},
    ClampedFamily{"hy_v4_vl", Kind::kClampedSwiGLU},
    ClampedFamily{"minimax_m3_vl", Kind::kClippedSwiGLU},
    ClampedFamily{"openai_privacy_filter", Kind::kClippedSwiGLU},
};

/// Their experts compute something else, and no tensor or key need show it.
struct OtherFamily {
  std::string_view name, reason;
};
constexpr std::array kOtherFamilies{
    OtherFamily{"inkling2", "soft-cap their gate and up"},
    OtherFamily{"inkling2_loop", "soft-cap their gate and up"},
    OtherFamily{"muse_spark", "normalize their outputs"},
};

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

/// Families name their keys freely, so this goes by the words that they use for such a setting.
bool bounds_an_activation(std::string_view key) {
  return contains_any(key, {"glu", "mlp", "moe", "ffn", "expert", "activation", "_act_"}) &&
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
  value.reject(fmt::format("silu or gelu_pytorch_tanh, {}", kOverride));
}

float read_parameter(std::optional<float> chosen, const Json& metadata, const Json& model,
                     float fallback) {
  if (chosen) return *chosen;
  if (const auto number = metadata.spelled<float>()) return *number;
  return model ? static_cast<float>(model.number()) : fallback;
}

}  // namespace

Kind Config::stated_activation(std::string_view name) const {
  if (const Json stated = metadata_["activation"]) return Activation::parse(stated.string());

  const std::string family = this->family();
  const auto* clamped = std::ranges::find(kClampedFamilies, family, &ClampedFamily::name);
  if (clamped != kClampedFamilies.end()) return clamped->kind;
  const auto* other = std::ranges::find(kOtherFamilies, family, &OtherFamily::name);
  if (other != kOtherFamilies.end()) {
    refuse("the experts of the model_type {} {}, which is not supported", family, other->reason);
  }
  check_unbounded(text_, name);
  check_unbounded(model_, name);

  const Json stated = find({"moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act"});
  if (stated) return read_hidden_act(stated);
  return contains_any(family, {"gemma"}) ? Kind::kGeGLU : Kind::kSwiGLU;
}

Activation Config::activation(const LoadOptions& options, std::string_view name) const {
  Activation activation{.kind = options.activation ? *options.activation : stated_activation(name)};
  const std::string_view kind = to_string(activation.kind);
  if (has_alpha(activation.kind)) {
    activation.alpha = read_parameter(options.swiglu_alpha, metadata_["alpha"],
                                      find({"swiglu_alpha"}), activation.alpha);
  } else if (options.swiglu_alpha) {
    refuse("swiglu_alpha belongs to clipped_swiglu, but the activation is {}", kind);
  }
  if (has_limit(activation.kind)) {
    activation.limit = read_parameter(options.swiglu_limit, metadata_["limit"],
                                      find({"swiglu_limit"}), activation.limit);
  } else if (options.swiglu_limit) {
    refuse("swiglu_limit belongs to clipped_swiglu and clamped_swiglu, but the activation is {}",
           kind);
  }
  check_activation(activation);
  return activation;
}

}  // namespace switchglu
