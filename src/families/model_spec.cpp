#include "families/model_spec.h"

#include <algorithm>
#include <cmath>

#include "core/refuse.h"
#include "ops/norm.h"
#include "switchglu/plan.h"

namespace switchglu {

namespace {

/// A null is a size that the family's code derives from the others.
Heads read_heads(const ModelConfig& config, int hidden_size) {
  constexpr int kMaxHeads = 512;
  Heads heads{.num_heads = config.find({"num_attention_heads"}).count(kMaxHeads)};
  heads.num_kv_heads =
      config.find_or_default("num_key_value_heads").count(kMaxHeads, heads.num_heads);
  if (heads.num_heads % heads.num_kv_heads != 0)
    config.find({"num_key_value_heads"}).reject("a divisor of num_attention_heads");
  heads.head_dim =
      config.find_or_default("head_dim").count(kMaxHeadDim, hidden_size / heads.num_heads);
  if (heads.head_dim == 0 || heads.head_dim % kHeadDimMultiple != 0 ||
      heads.head_dim > kMaxHeadDim) {
    refuse("config.json gives heads of size {}: expected a multiple of {} up to {}", heads.head_dim,
           kHeadDimMultiple, kMaxHeadDim);
  }
  return heads;
}

/// Returns the positions that a token sees in each layer.
std::vector<int> read_windows(const ModelConfig& config, const DecoderTraits& traits) {
  using Sliding = DecoderTraits::Sliding;
  const int layers = config.find({"num_hidden_layers"}).count(kMaxLayers);
  std::vector<int> windows(layers, kMaxContext);
  if (traits.sliding == Sliding::kNone ||
      (traits.slides_on_request && !config.find({"use_sliding_window"}).flag(false))) {
    return windows;
  }
  const Json size = config.find({"sliding_window"});
  const int window = size ? size.count(INT32_MAX)
                          : config.default_of("sliding_window")
                                .count(INT32_MAX, traits.window > 0 ? traits.window : kMaxContext);
  if (traits.sliding == Sliding::kAll) {
    if (!size.is_null()) std::ranges::fill(windows, window);
  } else if (const Json list = config.find({"layer_types"})) {
    const std::vector<Json> types = list.elements();
    if (std::ssize(types) != layers) list.reject(fmt::format("{} entries", layers));
    std::ranges::transform(types, windows.begin(), [&](const Json& type) {
      if (type.string() == "sliding_attention") return window;
      if (type.string() != "full_attention") type.reject("full_attention or sliding_attention");
      return kMaxContext;
    });
  } else {
    const Json end = config.find({"max_window_layers"});
    const int usual = traits.window_layers > 0 ? traits.window_layers : layers;
    const int count = std::min(layers, end ? end.integer() : usual);
    for (int i = 0; i < count; i += 2) windows[i] = window;
  }
  return windows;
}

}  // namespace

ModelSpec::ModelSpec(const ModelConfig& config, const std::function<bool(int layer)>& is_dense)
    : family(config.family_with([](const Family& each) { return each.decoder.has_value(); }, "")),
      hidden_size(config.find({"hidden_size"}).count(kMaxHiddenSize)) {
  const DecoderTraits traits = family.decoder.value_or(DecoderTraits{});
  const auto positive = [&](std::string_view key, double otherwise) {
    return static_cast<float>(config.setting({key}).positive(otherwise));
  };
  const auto has_module = [&](std::string_view name) {
    return std::ranges::count(family.tensors.modules, name) > 0;
  };
  if (hidden_size % kHiddenVector != 0)
    config.find({"hidden_size"}).reject(fmt::format("a multiple of {}", kHiddenVector));
  vocab_size = config.find({"vocab_size"}).count(kMaxWidth);
  norm_epsilon = static_cast<float>(config.setting({"rms_norm_eps"}).positive());

  if (const Json causal = config.find({"is_causal"}); !causal.flag(true)) {
    causal.reject("true, since bidirectional attention is not supported");
  }
  if (const Json chunks = config.find({"dual_chunk_attention_config"}); !chunks.is_empty()) {
    chunks.reject("none, since dual chunk attention is not supported");
  }
  AttentionSpec attention{.heads = read_heads(config, hidden_size),
                          .clip = traits.reads_clip_qkv ? positive("clip_qkv", 0) : 0,
                          .qk_norm = traits.qk_norm,
                          .has_sinks = has_module("self_attn.sinks"),
                          .needs_qkv_bias = config.has_bias("self_attn.q_proj"),
                          .needs_output_bias = config.has_bias("self_attn.o_proj")};
  const std::vector<int> windows = read_windows(config, traits);

  const int trained = config.find({"max_position_embeddings"}).count(INT32_MAX);
  if (traits.needs_rope_scaling && !config.find({"rope_scaling", "rope_parameters"}))
    config.find({"rope_scaling"}).reject("an object");
  ropes = {RopeSpec::read(config, attention.heads.head_dim, trained)};
  context_length =
      static_cast<int>(std::min<double>(std::max<double>(trained, ropes[0].context), kMaxContext));

  attention.scale = 1 / std::sqrt(static_cast<float>(attention.heads.head_dim));
  if (traits.reads_multipliers) {
    embedding_scale = positive("embedding_multiplier", 1);
    attention.scale = positive("attention_multiplier", 1);
    residual_scale = positive("residual_multiplier", 1);
    logit_scale = 1 / positive("logits_scaling", 1);
  }
  for (const int window : windows) {
    attention.window = window;
    LayerSpec layer{attention,
                    MoeSpec{config.experts(), has_module("mlp.shared_expert.down_proj") ||
                                                  has_module("mlp.shared_experts.down_proj")}};
    if (is_dense && is_dense(static_cast<int>(layers.size()))) layer.feed_forward = MlpSpec{};
    layers.push_back(layer);
  }
}

}  // namespace switchglu
