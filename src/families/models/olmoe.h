#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> olmoe() {
  const Names modules = attention_modules() + qk_norm_modules();
  return {{.name = "olmoe",
           .defaults = R"({
        "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
        "num_hidden_layers": 16, "num_attention_heads": 16, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05, "rope_theta": 10000.0, "attention_bias": false, "num_experts": 64,
        "num_experts_per_tok": 8, "norm_topk_prob": false})",
           .router = RouterTraits{.reads_norm_topk_prob = true},
           .decoder = DecoderTraits{.qk_norm = QkNorm::kAllHeads, .reads_clip_qkv = true},
           .tensors = {.modules = modules,
                       .required = modules,
                       .intermediate_size_key = "intermediate_size"},
           .mlx = MlxTraits{.can_tie = true, .fixed = R"({"clip_qkv": null})"},
           .gguf = GgufTraits{"olmoe"}}};
}

}  // namespace switchglu::models
