#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> gemma() {
  const Names own{"layer_scalar",
                  "router.per_expert_scale",
                  "router.scale",
                  "pre_feedforward_layernorm",
                  "pre_feedforward_layernorm_2",
                  "post_feedforward_layernorm",
                  "post_feedforward_layernorm_1",
                  "post_feedforward_layernorm_2"};
  constexpr std::string_view kAttention = R"({
    "global_head_dim": 512,
    "rope_parameters": {
      "sliding_attention": {"rope_theta": 1e4},
      "full_attention": {
        "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";
  const Family text{
      .name = "gemma4_text",
      .defaults = R"({
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "num_key_value_heads": 4, "head_dim": 256,
        "attention_bias": false, "attention_k_eq_v": false, "sliding_window": 512,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "enable_moe_block": false,
        "hidden_size_per_layer_input": 256, "final_logit_softcapping": null,
        "tie_word_embeddings": true})",
      .decoder = DecoderTraits{.qk_norm = QkNorm::kEachHead,
                               .sliding = DecoderTraits::Sliding::kFiveInSix,
                               .residual = DecoderTraits::Residual::kSandwich,
                               .has_global_heads = true,
                               .attention_defaults = kAttention},
      .tensors = {.modules = attention_modules() + qk_norm_modules() + mlp_modules("mlp") + own,
                  .required = Names{"self_attn.q_proj", "self_attn.o_proj"} + mlp_modules("mlp"),
                  .experts = "experts.switch_glu",
                  .router = "router.proj",
                  .top_k_key = "top_k_experts"},
      .mlx = MlxTraits{
          .can_tie = true,
          .needs = R"({"global_head_dim": 512})",
          .fixed = R"({"attention_bias": false, "hidden_activation": "gelu_pytorch_tanh"})"}};

  Family whole = text.renamed("gemma4");
  whole.tensors.root = "language_model.";
  whole.mlx->text_type = text.name;  // NOLINT(*-unchecked-optional-access): it is set above
  whole.gguf =
      GgufTraits{"gemma4", R"({"enable_moe_block": true, "hidden_size_per_layer_input": 0})"};
  return {text, whole};
}

}  // namespace switchglu::models
