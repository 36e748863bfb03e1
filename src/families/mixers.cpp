// Each layer's token mixer, as a family's code reads it from config.json.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/refuse.h"
#include "families/model_spec.h"

namespace switchglu {

namespace {

using Sliding = DecoderTraits::Sliding;

constexpr int kMaxHeads = 512;

void check_head_size(std::string_view what, int size, int multiple, int limit) {
  if (size == 0 || size % multiple != 0 || size > limit) {
    refuse("config.json gives {} of size {}: expected a multiple of {} up to {}", what, size,
           multiple, limit);
  }
}

GgufTraits gguf_traits(const ModelConfig& config) {
  return config.is_gguf() ? config.family().gguf.value_or(GgufTraits{}) : GgufTraits{};
}

/// A null is a size that the family's code derives from the others.
Heads read_heads(const ModelConfig& config, int hidden_size, const Json& kv_heads,
                 const Json& head_dim) {
  Heads heads{.num_heads = config.find({"num_attention_heads"}).count(kMaxHeads)};
  heads.num_kv_heads = kv_heads.count(kMaxHeads, heads.num_heads);
  if (heads.num_heads % heads.num_kv_heads != 0)
    kv_heads.reject("a divisor of num_attention_heads");
  heads.head_dim = head_dim.count(kMaxHeadDim, hidden_size / heads.num_heads);
  check_head_size("heads", heads.head_dim, kHeadDimMultiple, kMaxHeadDim);
  return heads;
}

/// Returns which of the `layers` have the type `special`, if `layer_types` says. The others must
/// have one of `usual`.
std::optional<std::vector<bool>> read_layer_types(const ModelConfig& config, int layers,
                                                  const std::string& special, const Names& usual) {
  const Json list = config.find({"layer_types"});
  if (!list) return std::nullopt;
  const std::vector<Json> types = list.elements();
  if (std::ssize(types) != layers) list.reject(fmt::format("{} entries", layers));
  std::vector<bool> is_special;
  for (const Json& type : types) {
    is_special.push_back(type.string() == special);
    if (!is_special.back() && std::ranges::count(usual, type.string()) == 0)
      type.reject(fmt::format("{} or {}", fmt::join(usual, ", "), special));
  }
  return is_special;
}

std::vector<bool> all_but_every(int period, int layers) {
  std::vector<bool> chosen(layers);
  for (int i = 0; i < layers; ++i) chosen[i] = (i + 1) % period != 0;
  return chosen;
}

std::vector<bool> read_sliding_layers(const ModelConfig& config, const DecoderTraits& traits,
                                      int layers) {
  std::vector<bool> slides(layers);
  if (traits.sliding == Sliding::kNone ||
      (traits.slides_on_request && !config.find({"use_sliding_window"}).flag(false))) {
    return slides;
  }
  if (traits.sliding == Sliding::kAll) {
    slides.assign(layers, !config.find({"sliding_window"}).is_null());
    return slides;
  }
  const auto stated = read_layer_types(config, layers, "sliding_attention", {"full_attention"});
  if (traits.sliding == Sliding::kFiveInSix) {
    slides = stated.value_or(all_but_every(6, layers));
    slides.back() = false;
    return slides;
  }
  if (stated) return *stated;
  const Json end = config.find({"max_window_layers"});
  const int usual = traits.window_layers > 0 ? traits.window_layers : layers;
  const int count = std::min(layers, end ? end.integer() : usual);
  for (int i = 0; i < count; i += 2) slides[i] = true;
  return slides;
}

int read_window(const ModelConfig& config, const DecoderTraits& traits) {
  const int usual = traits.window > 0 ? traits.window : kMaxContext;
  const Json window = config.find_or_default("sliding_window");
  if (window.is_null()) window.reject("a number of tokens, since some layers slide");
  return std::min(window.count(INT32_MAX, usual), kMaxContext);
}

std::vector<bool> read_linear_layers(const ModelConfig& config, const DecoderTraits& traits,
                                     int layers) {
  if (traits.delta_net == DecoderTraits::DeltaNet::kNone) return std::vector<bool>(layers);
  // Releases of transformers have called the indexed layers by each of these names.
  const Names others = traits.has_indexer
                           ? Names{"full_attention", "indexed_attention", "qwen_sparse_attention"}
                           : Names{"full_attention"};
  const auto stated = read_layer_types(config, layers, "linear_attention", others);
  return stated
             ? *stated
             : all_but_every(config.find({"full_attention_interval"}).count(INT32_MAX, 4), layers);
}

DeltaNetSpec read_delta_net(const ModelConfig& config, const DecoderTraits& traits) {
  const auto count = [&](std::string_view key, int limit) {
    return config.find_or_default(key).count(limit);
  };
  DeltaNetSpec spec{.heads = {count("linear_num_key_heads", kMaxHeads),
                              count("linear_num_value_heads", kMaxHeads),
                              count("linear_key_head_dim", kMaxDeltaDim),
                              count("linear_value_head_dim", kMaxDeltaDim)},
                    .taps = count("linear_conv_kernel_dim", kMaxTaps),
                    .is_by_key_head = traits.delta_net == DecoderTraits::DeltaNet::kByKeyHead &&
                                      !config.is_gguf()};
  spec.heads.is_tiled = gguf_traits(config).tiles_value_heads;
  if (spec.heads.value_heads % spec.heads.key_heads != 0)
    config.setting({"linear_num_value_heads"}).reject("a multiple of linear_num_key_heads");
  for (const int size : {spec.heads.key_dim, spec.heads.value_dim})
    check_head_size("linear heads", size, kDeltaDimMultiple, kMaxDeltaDim);

  const auto is_silu = [](const Json& name) {
    return !name || name.string() == "silu" || name.string() == "swish";
  };
  if (const Json name = config.find({"hidden_act"}); !is_silu(name)) name.reject("silu");
  if (const Json gate = config.find({"output_gate_type"}); !is_silu(gate)) {
    if (!traits.reads_output_gate_type) gate.reject("silu");
    if (gate.string() != "sigmoid") gate.reject("silu or sigmoid");
    spec.gate_is_sigmoid = true;
  }
  return spec;
}

IndexShape read_index(const ModelConfig& config, const RopeSpec& rope) {
  const auto count = [&](std::string_view key, int limit) {
    return config.find_or_default(key).count(limit);
  };
  count("indexer_kv_heads", 1);
  IndexShape shape{count("indexer_n_heads", kMaxIndexHeads), count("indexer_head_dim", kMaxHeadDim),
                   count("indexer_compress_ratio", kPageTokens)};
  check_head_size("indexer heads", shape.head_dim, kHeadDimMultiple, kMaxHeadDim);
  if (shape.head_dim < 2 * rope.distance)
    config.setting({"indexer_head_dim"}).reject("at least the columns that RoPE turns");
  if (kPageTokens % shape.group_tokens != 0)
    config.setting({"indexer_compress_ratio"}).reject(fmt::format("a divisor of {}", kPageTokens));
  constexpr int kMaxBudget = 1 << 16;
  const int tokens = count("indexer_budget", kMaxBudget);
  if (tokens % shape.group_tokens != 0)
    config.setting({"indexer_budget"}).reject("a multiple of indexer_compress_ratio");
  shape.budget = tokens / shape.group_tokens;
  return shape;
}

/// Gives Gemma's layer its own heads. transformers now writes those as `per_layer_config`.
void read_own_heads(const ModelConfig& config, int hidden_size, int layer, bool slides,
                    AttentionSpec& spec) {
  Json kv_heads = config.find_or_default("num_key_value_heads");
  Json head_dim = config.find_or_default("head_dim");
  spec.values_are_keys = !slides && config.setting({"attention_k_eq_v"}).flag(false);
  if (const Json overrides = config.find({"per_layer_config"})) {
    for (const auto& [number, own] : overrides.members()) {
      if (parse_number<int>(number) != layer) continue;
      for (const auto& [key, value] : own.members()) {
        if (key != "head_dim" && key != "num_key_value_heads")
          value.reject("none, since only the heads may differ between layers");
        (key == "head_dim" ? head_dim : kv_heads) = value;
      }
    }
  } else if (!slides) {
    head_dim = config.setting({"global_head_dim"});
    if (const Json global = config.find({"num_global_key_value_heads"});
        global && spec.values_are_keys)
      kv_heads = global;
  }
  spec.heads = read_heads(config, hidden_size, kv_heads, head_dim);
  spec.norms_values = true;
  spec.scale = 1;
}

/// Returns the RoPE's index, after appending it if it is new.
int index_of(const RopeSpec& rope, std::vector<RopeSpec>& ropes) {
  const auto found = std::ranges::find(ropes, rope);
  if (found != ropes.end()) return static_cast<int>(found - ropes.begin());
  ropes.push_back(rope);
  return static_cast<int>(ropes.size()) - 1;
}

void check_causal(const ModelConfig& config) {
  if (const Json causal = config.find({"is_causal"}); !causal.flag(true)) {
    causal.reject("true, since bidirectional attention is not supported");
  }
  if (const Json both = config.find({"use_bidirectional_attention"});
      !both.is_empty() && both.string() != "vision") {
    both.reject("vision or none, since bidirectional attention is not supported");
  }
  if (const Json chunks = config.find({"dual_chunk_attention_config"}); !chunks.is_empty()) {
    chunks.reject("none, since dual chunk attention is not supported");
  }
}

}  // namespace

std::vector<decltype(LayerSpec::mixer)> read_mixers(const ModelConfig& config, int hidden_size,
                                                    int trained, std::vector<RopeSpec>& ropes) {
  const Family& family = config.family();
  const DecoderTraits traits = family.decoder.value_or(DecoderTraits{});
  const auto positive = [&](std::string_view key, double otherwise) {
    return static_cast<float>(config.setting({key}).positive(otherwise));
  };
  check_causal(config);
  const bool has_norm = !traits.norms_on_request || config.setting({"use_qk_norm"}).flag(false);
  AttentionSpec usual{
      .heads = read_heads(config, hidden_size, config.find_or_default("num_key_value_heads"),
                          config.find_or_default("head_dim")),
      .clip = traits.reads_clip_qkv ? positive("clip_qkv", 0) : 0,
      .qk_norm = has_norm ? traits.qk_norm : QkNorm::kNone,
      .has_sinks = std::ranges::count(family.tensors.modules, "self_attn.sinks") > 0,
      .needs_qkv_bias = config.has_bias("self_attn.q_proj"),
      .needs_output_bias = config.has_bias("self_attn.o_proj"),
      .has_output_gate = traits.has_output_gate,
      .interleaves_rope = gguf_traits(config).interleaves_rope,
      .splits_indexer = config.is_gguf()};
  usual.scale = traits.reads_multipliers ? positive("attention_multiplier", 1)
                                         : 1 / std::sqrt(static_cast<float>(usual.heads.head_dim));
  const int layers = config.find({"num_hidden_layers"}).count(kMaxLayers);
  const std::vector<bool> slides = read_sliding_layers(config, traits, layers);
  const std::vector<bool> is_linear = read_linear_layers(config, traits, layers);
  if (traits.needs_rope_scaling && !config.find({"rope_scaling", "rope_parameters"}))
    config.find({"rope_scaling"}).reject("an object");
  if (!traits.has_global_heads) ropes = {RopeSpec::read(config, usual.heads.head_dim, trained)};
  if (traits.has_indexer) usual.index = read_index(config, ropes.front());

  std::vector<decltype(LayerSpec::mixer)> mixers;
  for (int layer = 0; layer < layers; ++layer) {
    if (is_linear[layer]) {
      mixers.emplace_back(read_delta_net(config, traits));
      continue;
    }
    AttentionSpec spec = usual;
    if (slides[layer]) spec.window = read_window(config, traits);
    if (traits.has_global_heads) {
      read_own_heads(config, hidden_size, layer, slides[layer], spec);
      spec.rope =
          index_of(RopeSpec::read(config, spec.heads.head_dim, trained, slides[layer]), ropes);
    }
    mixers.emplace_back(spec);
  }
  return mixers;
}

}  // namespace switchglu
