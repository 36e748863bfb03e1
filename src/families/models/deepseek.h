#pragma once

// DeepSeek, and the families that have its router: Kimi and GLM.

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> deepseek() {
  using enum RoutingRule::Scoring;
  const Names feed_forward = mlp_modules("mlp") + mlp_modules("mlp.shared_experts");
  const Names latent{"self_attn.q_proj",
                     "self_attn.q_a_proj",
                     "self_attn.q_a_layernorm",
                     "self_attn.q_b_proj",
                     "self_attn.kv_a_proj_with_mqa",
                     "self_attn.kv_a_layernorm",
                     "self_attn.kv_b_proj",
                     "self_attn.o_proj"};
  const std::map<std::string, Names> latent_biases{
      {"attention_bias", {"q_a_proj", "kv_a_proj_with_mqa", "o_proj"}}};

  const Family v2{.name = "deepseek_v2",
                  .defaults = R"({
        "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "attention_bias": false,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 64, "n_shared_experts": 2,
        "moe_intermediate_size": 1407, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0,
        "topk_method": "greedy"})",
                  .router = RouterTraits{.rule = {.normalize = false},
                                         .reads_scaling_factor = true,
                                         .reads_topk_method = true},
                  .tensors = {.modules = latent + feed_forward,
                              .required = {"self_attn.kv_b_proj", "self_attn.o_proj"},
                              .biased_if = latent_biases,
                              .experts_key = "n_routed_experts"},
                  // mlx-lm has only YaRN here, and a factor of 1 turns that off.
                  .mlx = MlxTraits{.needs = R"({"rope_scaling": {"type": "yarn", "factor": 1.0}})",
                                   .fixed = R"({"norm_topk_prob": false})"}};

  const Family v3{
      .name = "deepseek_v3",
      .defaults = R"({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "attention_bias": false,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "num_key_value_heads": 128,
        "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048,
        "num_experts_per_tok": 8, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "n_group": 8, "topk_group": 4})",
      .router = RouterTraits{.rule = {.scoring = kSigmoid},
                             .reads_norm_topk_prob = true,
                             .reads_scaling_factor = true,
                             .reads_groups = true},
      // mlx-lm splits kv_b_proj into these two at load, and would quantize it a second time.
      .tensors = {.modules =
                      latent + feed_forward + Names{"self_attn.embed_q", "self_attn.unembed_out"},
                  .required = {"self_attn.kv_a_proj_with_mqa", "self_attn.o_proj"},
                  .biased_if = latent_biases,
                  .has_selection_bias = true,
                  .has_draft_layers = true,
                  .experts_key = "n_routed_experts"},
      .mlx = MlxTraits{.unquantized = {"self_attn.kv_b_proj"},
                       .fixed = R"({"rope_interleave": true})"}};
  const Family kimi{
      .name = "kimi_k2", .defaults = v3.defaults, .router = v3.router, .tensors = v3.tensors};

  const Family v4{
      .name = "deepseek_v4",
      .defaults = R"({"routed_scaling_factor": 1.5})",
      .experts = {Activation::Kind::kClampedSwiGLU},
      .router = RouterTraits{.rule = {.scoring = kSqrtSoftplus}, .reads_scaling_factor = true},
      .tensors = {.modules = feed_forward}};

  const Family glm{.name = "glm4_moe",
                   .defaults = R"({
        "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05, "rope_theta": 10000.0, "num_key_value_heads": 8,
        "attention_bias": false, "use_qk_norm": false, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "n_shared_experts": 1, "moe_intermediate_size": 1408,
        "num_experts_per_tok": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0,
        "norm_topk_prob": true, "n_group": 1, "topk_group": 1})",
                   .router = RouterTraits{.rule = {.scoring = kSigmoid},
                                          .reads_norm_topk_prob = true,
                                          .reads_scaling_factor = true,
                                          .reads_groups = true},
                   .decoder = DecoderTraits{.qk_norm = QkNorm::kEachHead,
                                            .norms_on_request = true,
                                            .reads_partial_rotary = true},
                   .tensors = {.modules = attention_modules() + qk_norm_modules() + feed_forward,
                               .biased_if = {{"attention_bias", qkv_modules()}},
                               .has_selection_bias = true,
                               .has_draft_layers = true,
                               .experts_key = "n_routed_experts"},
                   .mlx = MlxTraits{.fixed = R"({"rope_scaling": null})"},
                   .gguf = GgufTraits{"glm4moe", R"({"norm_topk_prob": false})"}};
  return {v2, v3, kimi, kimi.renamed("deepseek_v32"), v4, glm};
}

}  // namespace switchglu::models
