#pragma once

// A whole model's shapes and settings: what its `Family` makes of its config.json.

#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "families/model_config.h"
#include "ops/delta_rule.h"
#include "ops/indexer.h"

namespace switchglu {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxContext = 1 << 20;

/// Rotary position embedding: plain, linear, YaRN or proportional.
struct RopeSpec {
  std::vector<float> frequencies;  ///< in radians a position, for each pair of columns that turns
  int distance = 0;                ///< between a pair's columns
  float scale = 1;                 ///< of queries and of keys
  double context = 0;              ///< that YaRN stretches to, if it is used

  /// The length of the `trained` context serves where the scaling is silent.
  static RopeSpec read(const ModelConfig& config, int head_dim, int trained);
  /// Reads the RoPE of one type of layer, in a family that has one for each.
  static RopeSpec read(const ModelConfig& config, int head_dim, int trained, bool is_sliding);
  /// Returns the cos/sin table of `count` positions from `first` on, as [position][frequency].
  [[nodiscard]] std::vector<Rotary::CosSin> cos_sin(int first, int count) const;

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;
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
  bool has_output_gate = false;
  /// Whether the checkpoint has the two rows of each RoPE pair side by side.
  bool interleaves_rope = false;
  bool splits_indexer = false;   ///< whether its queries and its key have a matrix each
  bool norms_values = false;     ///< without weights
  bool values_are_keys = false;  ///< as they are before their norm and RoPE
  std::optional<IndexShape> index = {};

  [[nodiscard]] bool slides() const { return window < kMaxContext; }
  [[nodiscard]] int query_size() const { return heads.num_heads * heads.head_dim; }
  [[nodiscard]] int q_proj_size() const { return (has_output_gate ? 2 : 1) * query_size(); }
  [[nodiscard]] int kv_size() const { return heads.num_kv_heads * heads.head_dim; }
};

struct DeltaNetSpec {
  DeltaHeads heads;
  int taps = 0;
  bool gate_is_sigmoid = false;
  /// Whether the checkpoint has two input projections, whose rows go key head by key head.
  bool is_by_key_head = false;
};

/// Its intermediate size is its tensors'.
struct MlpSpec {};

struct MoeSpec {
  std::optional<int> experts;  ///< if config.json says
  bool has_shared_expert = false;
};

/// Experts beside a dense MLP. Those two and the router each have an input of their own.
struct ParallelSpec {
  int experts = 0;
  int top_k = 0;
};

/// An embedding of the n-grams that end at a token, which is added to the residual's streams.
struct NgramSpec {
  int longest = 0;         ///< of the n-grams, which start at 2
  int heads_per_size = 0;  ///< each of which hashes to one row of the table
  int columns = 0;         ///< of all those rows together
  int taps = 0;
  int end_token = 0;     ///< that no n-gram reaches past
  int row_multiple = 1;  ///< to which the table is padded

  [[nodiscard]] int heads() const { return (longest - 1) * heads_per_size; }
};

struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  std::variant<MlpSpec, MoeSpec, ParallelSpec> feed_forward;
  std::optional<NgramSpec> ngrams = {};
};

/// A tensor outside the feed-forward, by its name from inside its layer.
struct TensorSpec {
  enum class Kind : std::uint8_t {
    kMatrix,  ///< a module, in any format
    kNorm,    ///< `rows` weights, to which the family may add one
    kValues,  ///< `rows` of them
    kTaps,    ///< `columns` for each of `rows` channels
  };

  std::string name;
  Kind kind;
  int rows;
  int columns = 1;
  bool needs_bias = false;
};

/// The families whose names an MTP head's tensors can have.
enum class MtpNames : std::uint8_t { kDeepSeek, kQwen3, kQwen4 };

struct ModelSpec {
  using Residual = DecoderTraits::Residual;

  /// Refuses a family without a decoder, and sizes past the limits. A checkpoint's tensors have the
  /// last word on whether a layer `is_dense`.
  explicit ModelSpec(const ModelConfig& config,
                     const std::function<bool(int layer)>& is_dense = {});

  /// Returns a layer's tensors. The layer after the last has those that lead to the head.
  [[nodiscard]] std::vector<TensorSpec> tensors(int layer) const;

  /// Returns what an MTP head of this model would be: one layer, with full attention and the last
  /// layer's feed-forward.
  [[nodiscard]] std::optional<ModelSpec> mtp_head() const;
  /// Returns the tensors that make its input: the norms of the embedding and of the hidden state,
  /// and then their projections, which may be one matrix.
  [[nodiscard]] std::vector<TensorSpec> mtp_input_tensors(MtpNames names) const;

  const Family& family;
  int hidden_size = 0;
  int vocab_size = 0;
  int context_length = 0;
  int window = kMaxContext;  ///< of the layers that slide
  float norm_epsilon = 0;
  std::vector<LayerSpec> layers;
  std::vector<RopeSpec> ropes;

  Residual residual = Residual::kPreNorm;
  int streams = 1;   ///< of the residual
  int low_rank = 0;  ///< of the hyper-connections' gates
  float embedding_scale = 1;
  float residual_scale = 1;  ///< of what a layer adds
  float logit_scale = 1;
  float logit_cap = 0;  ///< 0 for none
};

/// Returns each layer's mixer, and appends the RoPEs that they use. It is in mixers.cpp.
std::vector<decltype(LayerSpec::mixer)> read_mixers(const ModelConfig& config, int hidden_size,
                                                    int trained, std::vector<RopeSpec>& ropes);

}  // namespace switchglu
