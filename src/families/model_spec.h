#pragma once

// A whole model's shapes and settings: what its `Family` makes of its config.json.

#include <functional>
#include <variant>
#include <vector>

#include "families/model_config.h"
#include "ops/rope.h"

namespace switchglu {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxContext = 1 << 20;

/// Rotary position embedding: plain, linear or YaRN.
struct RopeSpec {
  std::vector<float> frequencies;  ///< in radians a position, for half a head
  float scale = 1;                 ///< of queries and of keys
  double context = 0;              ///< that YaRN stretches to, if it is used

  /// The length of the `trained` context serves where the scaling is silent.
  static RopeSpec read(const ModelConfig& config, int head_dim, int trained);
  /// Returns the cos/sin table of `count` positions from `first` on, as [position][half a head].
  [[nodiscard]] std::vector<RopeAppend::CosSin> cos_sin(int first, int count) const;
};

struct AttentionSpec {
  Heads heads;
  int rope = 0;  ///< in `ModelSpec::ropes`
  int window = kMaxContext;
  float scale = 1;
  float clip = 0;  ///< of queries, keys and values; 0 for none
  QkNorm qk_norm = QkNorm::kNone;
  bool has_sinks = false;
  bool needs_qkv_bias = false, needs_output_bias = false;

  [[nodiscard]] int query_size() const { return heads.num_heads * heads.head_dim; }
  [[nodiscard]] int kv_size() const { return heads.num_kv_heads * heads.head_dim; }
};

/// Its intermediate size is its tensors'.
struct MlpSpec {};

struct MoeSpec {
  std::optional<int> experts;  ///< if config.json says
  bool has_shared_expert = false;
};

struct LayerSpec {
  std::variant<AttentionSpec> mixer;
  std::variant<MlpSpec, MoeSpec> feed_forward;
};

struct ModelSpec {
  /// Refuses a family without a decoder, and sizes past the limits. A checkpoint's tensors have the
  /// last word on whether a layer `is_dense`.
  explicit ModelSpec(const ModelConfig& config,
                     const std::function<bool(int layer)>& is_dense = {});

  const Family& family;
  int hidden_size = 0;
  int vocab_size = 0;
  int context_length = 0;
  float norm_epsilon = 0;
  std::vector<LayerSpec> layers;
  std::vector<RopeSpec> ropes;

  float embedding_scale = 1;
  float residual_scale = 1;  ///< of what a layer adds
  float logit_scale = 1;
};

}  // namespace switchglu
