// Each family's decoder, as its model code in transformers has it.

#include "model/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/residual.h"
#include "core/refuse.h"
#include "model/settings.h"

namespace switchglu::model {
namespace {

/// Which layers have a sliding window, where `layer_types` does not say.
enum class Sliding : std::uint8_t { kNone, kAll, kEveryOther };

struct Family {
  std::string_view name;
  HeadNorm head_norm = HeadNorm::kNone;
  Sliding sliding = Sliding::kNone;
  bool slides_on_request = false;  ///< only with `use_sliding_window`
  bool has_sinks = false;
  bool has_clip = false;
  bool has_multipliers = false;
  bool has_shared_expert = false;
  /// Gives attention its learned biases. Only "attention_bias" gives o_proj one.
  std::string_view bias_key = "attention_bias";
  // Where the configuration is silent.
  bool has_bias = false;
  double epsilon = 1e-6;
  double theta = 1e4;
  int key_heads = 0;  ///< 0 for one to each query head
  int head_size = 0;  ///< 0 for a query head's share of the hidden size
  int window = kMaxContext;
  int window_layers = kMaxLayers;
  bool needs_rope_scaling = false;  ///< since its implementations differ over that
};

constexpr std::array kFamilies{
    Family{.name = "gpt_oss",
           .sliding = Sliding::kEveryOther,
           .has_sinks = true,
           .has_bias = true,
           .epsilon = 1e-5,
           .theta = 1.5e5,
           .key_heads = 8,
           .head_size = 64,
           .window = 128,
           .needs_rope_scaling = true},
    Family{.name = "granitemoe", .has_multipliers = true},
    Family{.name = "mixtral",
           .sliding = Sliding::kAll,
           .bias_key = "",
           .epsilon = 1e-5,
           .theta = 1e6,
           .key_heads = 8},
    Family{.name = "olmoe", .head_norm = HeadNorm::kAllHeads, .has_clip = true, .epsilon = 1e-5},
    Family{.name = "qwen2_moe",
           .sliding = Sliding::kEveryOther,
           .slides_on_request = true,
           .has_shared_expert = true,
           .bias_key = "qkv_bias",
           .has_bias = true,
           .key_heads = 16,
           .window = 4096,
           .window_layers = 28},
    Family{.name = "qwen3_moe",
           .head_norm = HeadNorm::kEachHead,
           .sliding = Sliding::kAll,
           .slides_on_request = true,
           .key_heads = 4,
           .window = 4096},
    Family{.name = "qwen3_vl_moe", .head_norm = HeadNorm::kEachHead, .theta = 5e5, .key_heads = 16},
};

const Family& family_of(const Config& config) {
  const auto* family = std::ranges::find(kFamilies, config.family(), &Family::name);
  if (family != kFamilies.end()) return *family;
  std::vector<std::string_view> names(kFamilies.size());
  std::ranges::transform(kFamilies, names.begin(), &Family::name);
  const std::string expected = fmt::format("one of {}", fmt::join(names, ", "));
  if (const Json type = config.find({"model_type"})) type.reject(expected);
  refuse("the checkpoint has no config.json with a model_type: expected {}", expected);
}

/// A missing value is the family's `usual` one, if it has one. A null is always the `derived` one.
int read_size(const Json& value, int most, int usual, int derived) {
  return read_count(value, most, usual == 0 || value.is_null() ? derived : usual);
}

Heads read_heads(const Config& config, const Family& family, int hidden) {
  constexpr int kMostHeads = 512;
  Heads heads{.queries = read_count(config.find({"num_attention_heads"}), kMostHeads)};
  const Json keys = config.find({"num_key_value_heads"});
  heads.keys = read_size(keys, kMostHeads, family.key_heads, heads.queries);
  if (heads.queries % heads.keys != 0) keys.reject("a divisor of num_attention_heads");
  heads.size =
      read_size(config.find({"head_dim"}), kMaxHeadSize, family.head_size, hidden / heads.queries);
  if (heads.size == 0 || heads.size % kHeadGranule != 0 || heads.size > kMaxHeadSize) {
    refuse("config.json gives heads of size {}: expected a multiple of {} up to {}", heads.size,
           kHeadGranule, kMaxHeadSize);
  }
  return heads;
}

std::vector<int> read_windows(const Config& config, const Family& family) {
  const int layers = read_count(config.find({"num_hidden_layers"}), kMaxLayers);
  std::vector<int> windows(layers, kMaxContext);
  if (family.sliding == Sliding::kNone ||
      (family.slides_on_request && !config.find({"use_sliding_window"}).flag(false))) {
    return windows;
  }
  const Json size = config.find({"sliding_window"});
  const int window = read_count(size, INT32_MAX, family.window);
  if (family.sliding == Sliding::kAll) {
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
    const int count = std::min(layers, end ? end.integer() : family.window_layers);
    for (int i = 0; i < count; i += 2) windows[i] = window;
  }
  return windows;
}

}  // namespace

Architecture::Architecture(const Config& config) {
  const Family& facts = family_of(config);
  const auto positive = [&](std::string_view key, double otherwise) {
    return static_cast<float>(read_positive(config.find({key}), otherwise));
  };
  family = facts.name;
  const Json hidden_size = config.find({"hidden_size"});
  hidden = read_count(hidden_size, kMaxResidual);
  if (hidden % kResidualRun != 0) hidden_size.reject(fmt::format("a multiple of {}", kResidualRun));
  vocabulary = read_count(config.find({"vocab_size"}), kMaxWidth);
  epsilon = positive("rms_norm_eps", facts.epsilon);

  if (const Json causal = config.find({"is_causal"}); !causal.flag(true)) {
    causal.reject("true, since bidirectional attention is not supported");
  }
  if (const Json chunks = config.find({"dual_chunk_attention_config"}); !chunks.is_empty()) {
    chunks.reject("none, since dual chunk attention is not supported");
  }
  heads = read_heads(config, facts, hidden);
  head_norm = facts.head_norm;
  has_sinks = facts.has_sinks;
  has_shared_expert = facts.has_shared_expert;
  needs_qkv_bias = config.find({facts.bias_key}).flag(facts.has_bias);
  needs_output_bias = needs_qkv_bias && facts.bias_key == "attention_bias";
  if (facts.has_clip) clip = positive("clip_qkv", 0);
  windows = read_windows(config, facts);

  const int trained = read_count(config.find({"max_position_embeddings"}), INT32_MAX);
  if (facts.needs_rope_scaling && !config.find({"rope_scaling", "rope_parameters"})) {
    config.find({"rope_scaling"}).reject("an object");
  }
  rope = read_rope(config, heads.size, facts.theta, trained);
  context = static_cast<int>(std::min<double>(std::max<double>(trained, rope.reach), kMaxContext));

  attention_scale = 1 / std::sqrt(static_cast<float>(heads.size));
  if (facts.has_multipliers) {
    embedding_scale = positive("embedding_multiplier", 1);
    attention_scale = positive("attention_multiplier", 1);
    residual_scale = positive("residual_multiplier", 1);
    logit_scale = 1 / positive("logits_scaling", 1);
  }
}

}  // namespace switchglu::model
