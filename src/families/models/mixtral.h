#pragma once

// Mixtral, and Phi-MoE, which has its tensors but another router.

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> mixtral() {
  const Family mixtral{
      .name = "mixtral",
      .defaults = R"({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05, "rope_theta": 1000000.0, "num_key_value_heads": 8,
        "num_local_experts": 8, "num_experts_per_tok": 2})",
      .router = RouterTraits{},
      .decoder = DecoderTraits{.sliding = DecoderTraits::Sliding::kAll},
      .tensors = {.experts = "block_sparse_moe.switch_mlp",
                  .router = "block_sparse_moe.gate",
                  .biased_if = {},
                  .experts_key = "num_local_experts",
                  .intermediate_size_key = "intermediate_size"},
      .mlx = MlxTraits{.can_tie = true,
                       .reads_head_dim = false,
                       .fixed = R"({"rope_scaling": null, "sliding_window": null})"},
      .gguf = GgufTraits{.architecture = "llama", .interleaves_rope = true}};

  Family phi{
      .name = "phimoe",
      .defaults = R"({
        "vocab_size": 32064, "hidden_size": 4096, "intermediate_size": 6400,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05, "rope_theta": 1000000.0, "num_key_value_heads": 8,
        "attention_bias": false, "lm_head_bias": false, "num_local_experts": 16,
        "num_experts_per_tok": 2})",
      .tensors = mixtral.tensors,
      .mlx = MlxTraits{
          .reads_head_dim = false,
          .fixed = R"({"attention_bias": true, "lm_head_bias": true, "sliding_window": null})"}};
  phi.tensors.biased = {"input_layernorm", "post_attention_layernorm", "model.norm"};
  phi.tensors.biased_if = {{"attention_bias", attention_modules()}, {"lm_head_bias", {"lm_head"}}};
  return {mixtral, phi};
}

}  // namespace switchglu::models
