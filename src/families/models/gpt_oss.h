#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> gpt_oss() {
  using enum ExpertTraits::GateUpOrder;
  const Family gpt_oss{
      .name = "gpt_oss",
      .telltale_keys = {"experts_per_token", "rope_ntk_alpha"},  // of OpenAI's own files
      .defaults = R"({
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05, "rope_theta": 150000.0, "num_key_value_heads": 8, "head_dim": 64,
        "attention_bias": true, "sliding_window": 128, "num_local_experts": 128,
        "num_experts_per_tok": 4, "rope_parameters": {"rope_type": "yarn", "factor": 32.0,
        "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false,
        "original_max_position_embeddings": 4096}})",
      .experts = {Activation::Kind::kClippedSwiGLU, kInterleaved},
      .router = RouterTraits{},
      .decoder =
          DecoderTraits{.sliding = DecoderTraits::Sliding::kEveryOther, .needs_rope_scaling = true},
      .tensors = {.modules = attention_modules() + Names{"self_attn.sinks"},
                  .experts = "mlp.experts",
                  .router = "mlp.router",
                  .biased = Names{"mlp.router"} + mlp_modules("mlp.experts"),
                  .experts_key = "num_local_experts",
                  .intermediate_size_key = "intermediate_size"},
      .mlx = MlxTraits{.fixed =
                           R"({"attention_bias": true, "swiglu_alpha": 1.702, "swiglu_limit": 7})"},
      .gguf = GgufTraits{"gpt-oss", R"({"rope_scaling": {"truncate": false}})"}};
  return {gpt_oss,
          {.name = "openai_privacy_filter",
           .experts = {Activation::Kind::kClippedSwiGLU, kConcatenated}}};
}

}  // namespace switchglu::models
