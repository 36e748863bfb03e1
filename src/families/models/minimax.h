#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> minimax() {
  const Names attention = attention_modules() + qk_norm_modules();
  return {{.name = "minimax_m2",
           .defaults = R"({
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-06, "rope_theta": 5000000.0, "num_key_value_heads": 8, "head_dim": 128,
        "num_local_experts": 256, "num_experts_per_tok": 8})",
           .router = RouterTraits{.rule = {.scoring = RoutingRule::Scoring::kSigmoid}},
           .decoder = DecoderTraits{.qk_norm = QkNorm::kAllHeads, .reads_partial_rotary = true},
           .tensors = {.modules = attention,
                       .required = attention,
                       .experts = "block_sparse_moe.switch_mlp",
                       .router = "block_sparse_moe.gate",
                       .biased_if = {},
                       .has_selection_bias = true,
                       .selection_bias = "block_sparse_moe.e_score_correction_bias",
                       .experts_key = "num_local_experts",
                       .intermediate_size_key = "intermediate_size"},
           .mlx = MlxTraits{.needs = R"({"shared_intermediate_size": 0, "rotary_dim": null})",
                            .fixed = R"({"rope_scaling": null, "use_qk_norm": true})"},
           .gguf = GgufTraits{"minimax-m2"}}};
}

}  // namespace switchglu::models
