#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> granite() {
  return {{.name = "granitemoe",
           .defaults = R"({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "attention_bias": false,
        "num_local_experts": 8, "num_experts_per_tok": 2, "logits_scaling": 1.0,
        "attention_multiplier": 1.0, "embedding_multiplier": 1.0, "residual_multiplier": 1.0})",
           .router = RouterTraits{},
           .decoder = DecoderTraits{.reads_multipliers = true},
           .tensors = {.experts = "block_sparse_moe.switch_mlp",
                       .router = "block_sparse_moe.router.layer",
                       .is_sensitive = true,
                       .experts_key = "num_local_experts",
                       .intermediate_size_key = "intermediate_size"},
           .mlx = MlxTraits{.can_tie = true, .reads_head_dim = false},
           .gguf = GgufTraits{.architecture = "granitemoe", .interleaves_rope = true}}};
}

}  // namespace switchglu::models
