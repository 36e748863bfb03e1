#pragma once

// All that switchglu knows of a model family. The loader, the router, the decoder, the random
// model, the converter and the integrations read this one description. Each header in
// families/models/ defines a function of its own name that returns some families, and the build
// finds those headers, so a new family is one file.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "switchglu/activation.h"
#include "switchglu/routing_rule.h"

namespace switchglu {

using Names = std::vector<std::string>;

inline Names operator+(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Names under(const std::string& parent, Names children) {
  for (std::string& child : children) child.insert(0, parent + ".");
  return children;
}

inline Names mlp_modules(const std::string& prefix) {
  return under(prefix, {"gate_proj", "up_proj", "down_proj"});
}
inline Names qkv_modules() { return {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}; }
inline Names attention_modules() { return qkv_modules() + Names{"self_attn.o_proj"}; }
inline Names qk_norm_modules() { return {"self_attn.q_norm", "self_attn.k_norm"}; }

struct ExpertTraits {
  /// How a fused `gate_up` tensor orders its rows. If that is not known, gate's half comes first,
  /// unless there are biases: those mark relatives that may order their rows either way.
  enum class GateUpOrder : std::uint8_t { kUnknown, kConcatenated, kInterleaved };

  /// A clamp that is in the model's code, whatever `hidden_act` says.
  std::optional<Activation::Kind> activation = {};
  GateUpOrder gate_up_order = GateUpOrder::kUnknown;
  /// What else the experts do, if no tensor or key need show that they cannot be run.
  std::string_view unsupported = {};
};

struct RouterTraits {
  RoutingRule rule = {};  ///< where config.json and the defaults are silent
  // These say which keys the family's code reads.
  bool reads_norm_topk_prob = false;
  bool reads_scaling_factor = false;
  bool reads_groups = false;
  bool reads_topk_method = false;  ///< which switches the groups on
};

/// How queries and keys are normalized.
enum class QkNorm : std::uint8_t { kNone, kEachHead, kAllHeads };

/// What the decoder does that no tensor shows.
struct DecoderTraits {
  /// Which layers have a sliding window, where `layer_types` does not say.
  enum class Sliding : std::uint8_t { kNone, kAll, kEveryOther, kFiveInSix };
  /// How the parts of a layer read the residual and add to it.
  enum class Residual : std::uint8_t {
    kPreNorm,
    kSandwich,          ///< Gemma's norms on both sides, with a dense MLP beside the experts
    kHyperConnections,  ///< Qwen4's several streams, to which n-gram embeddings may add
  };
  /// Whether most layers are gated delta-nets, and how those store their input projections.
  enum class DeltaNet : std::uint8_t { kNone, kSeparate, kByKeyHead };

  QkNorm qk_norm = QkNorm::kNone;
  bool norms_on_request = false;  ///< QK-norm only with `use_qk_norm`
  Sliding sliding = Sliding::kNone;
  bool slides_on_request = false;  ///< only with `use_sliding_window`
  int window = 0;         ///< where neither config.json nor `defaults` gives one; 0 for none
  int window_layers = 0;  ///< the default of `max_window_layers`; 0 for all
  bool reads_clip_qkv = false;
  bool reads_multipliers = false;
  bool needs_rope_scaling = false;  ///< since its implementations differ over the default
  bool reads_partial_rotary = false;
  Residual residual = Residual::kPreNorm;
  bool norms_add_one = false;  ///< to their weights
  DeltaNet delta_net = DeltaNet::kNone;
  bool reads_output_gate_type = false;  ///< of the delta-net
  bool has_output_gate = false;         ///< after attention, with its logits inside `q_proj`
  bool has_indexer = false;
  /// Gemma's attention has heads and a RoPE for each type of layer, a V norm, and no scale.
  bool has_global_heads = false;
  /// More defaults, as JSON, which unlike the family's the converter does not fill in.
  std::string_view attention_defaults = "{}";
};

/// The modules of a layer, by mlx-lm's names from inside the layer. checkpoint/names.h knows
/// Hugging Face's other spellings of the experts and the router.
struct TensorMap {
  /// Those that a layer may have, beside its two norms, its router and its experts.
  Names modules = attention_modules();
  Names required = attention_modules();  ///< those of them that every layer has
  std::string experts = "mlp.switch_mlp";
  std::string router = "mlp.gate";
  std::string root = {};  ///< of all names, in a model that also has a vision tower
  /// The modules that have a learned bias: always, and where a key of config.json is true.
  Names biased = {};
  std::map<std::string, Names> biased_if = {{"attention_bias", attention_modules()}};
  bool has_selection_bias = false;
  std::string selection_bias = "mlp.gate.e_score_correction_bias";  ///< where it has one
  bool has_draft_layers = false;  ///< after the last layer, to predict further tokens
  /// Whether attention and the head need 8 bits, as measured on a trained model.
  bool is_sensitive = false;
  // The keys of config.json that give the experts' sizes.
  std::string experts_key = "num_experts";
  std::string intermediate_size_key = "moe_intermediate_size";
  std::string top_k_key = "num_experts_per_tok";
};

/// How mlx-lm's code for the family differs from transformers'.
struct MlxTraits {
  bool can_tie = false;  ///< whether it can use the embedding as the head
  bool reads_head_dim = true;
  Names unquantized = {};  ///< matrices that it cannot load quantized
  /// Tensors to which transformers adds 1 when it runs, and mlx-lm when it converts.
  Names shifted = {};
  /// Whether only some of the family's converters add that 1. `switchglu quantize` then does not.
  bool shift_varies = false;
  /// Settings that only mlx-lm requires, as JSON. A null is one that follows from the others.
  std::string_view needs = "{}";
  std::string_view fixed = "{}";  ///< settings that it assumes whatever config.json says, as JSON
  /// In a model with other towers, the `model_type` of the text model, which is all that it keeps.
  std::string_view text_type = {};
};

/// How llama.cpp's converter stores the family in a GGUF file.
struct GgufTraits {
  std::string_view architecture;
  /// Settings that llama.cpp assumes unless the file says otherwise, as JSON.
  std::string_view assumes = "{}";
  bool interleaves_rope = false;   ///< by permuting the rows of q and k
  bool tiles_value_heads = false;  ///< see `DeltaHeads`
};

/// What is left unset is not supported for the family.
struct Family {
  std::string_view name;  ///< the `model_type`
  /// Keys that together identify the family in a config.json that has no `model_type`.
  Names telltale_keys = {};
  /// The value that transformers gives each setting that config.json leaves out, as JSON. The
  /// converter fills in all of them. The loader still requires the model's sizes.
  std::string_view defaults = "{}";
  ExpertTraits experts = {};
  std::optional<RouterTraits> router = {};
  std::optional<DecoderTraits> decoder = {};
  TensorMap tensors = {};
  std::optional<MlxTraits> mlx = {};
  std::optional<GgufTraits> gguf = {};

  /// Returns a family that differs from this one only in its name, and has no GGUF files.
  [[nodiscard]] Family renamed(std::string_view other) const {
    Family family = *this;
    family.name = other;
    family.gguf.reset();
    return family;
  }
};

/// Returns every family, in the order of their names.
const std::vector<Family>& families();
/// Returns a family without a name, and with nothing set, for one that is not known.
const Family& find_family(std::string_view name);

}  // namespace switchglu
