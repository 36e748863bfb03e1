#pragma once

#include "families/family.h"

namespace switchglu::models {

inline std::vector<Family> qwen() {
  using enum DecoderTraits::Sliding;
  const Names normed = attention_modules() + qk_norm_modules();
  const Names shared_expert = mlp_modules("mlp.shared_expert") + Names{"mlp.shared_expert_gate"};
  const RouterTraits router{.reads_norm_topk_prob = true};

  const Family qwen2{
      .name = "qwen2_moe",
      .defaults = R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "num_key_value_heads": 16, "qkv_bias": true, "num_experts": 60,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
        "num_experts_per_tok": 4, "norm_topk_prob": false})",
      .router = router,
      .decoder = DecoderTraits{.sliding = kEveryOther,
                               .slides_on_request = true,
                               .window = 4096,
                               .window_layers = 28},
      .tensors = {.modules = attention_modules() + mlp_modules("mlp") + shared_expert,
                  .biased_if = {{"qkv_bias", qkv_modules()}}},
      .mlx = MlxTraits{.reads_head_dim = false, .fixed = R"({
        "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": false,
        "qkv_bias": true, "rope_scaling": null, "use_sliding_window": false})"},
      .gguf = GgufTraits{"qwen2moe"}};

  constexpr std::string_view kFixed =
      R"({"attention_bias": false, "rope_scaling": null, "use_sliding_window": false})";
  constexpr std::string_view kNormalizes = R"({"norm_topk_prob": true})";
  const Family qwen3{.name = "qwen3_moe",
                     .defaults = R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "num_key_value_heads": 4, "attention_bias": false,
        "num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
        "norm_topk_prob": false})",
                     .router = router,
                     .decoder = DecoderTraits{.qk_norm = QkNorm::kEachHead,
                                              .sliding = kAll,
                                              .slides_on_request = true,
                                              .window = 4096},
                     .tensors = {.modules = normed + mlp_modules("mlp"), .required = normed},
                     .mlx = MlxTraits{.can_tie = true, .fixed = kFixed},
                     .gguf = GgufTraits{"qwen3moe", kNormalizes}};

  // On text alone, the three axes of its RoPE move together, and it is Qwen3-MoE.
  const Family vision{
      .name = "qwen3_vl_moe",
      .defaults = R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-06, "rope_theta": 500000.0, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "num_key_value_heads": 16, "attention_bias": false,
        "num_experts": 60, "moe_intermediate_size": 1408, "num_experts_per_tok": 4})",
      .router = RouterTraits{},
      .decoder = DecoderTraits{.qk_norm = QkNorm::kEachHead},
      .tensors = {.modules = qwen3.tensors.modules, .required = normed, .root = "language_model."},
      .mlx =
          MlxTraits{
              .needs = R"({"norm_topk_prob": true})", .fixed = kFixed, .text_type = "qwen3_moe"},
      .gguf = GgufTraits{"qwen3vlmoe"}};

  const Names delta_net = under("linear_attn", {"A_log", "conv1d", "dt_bias", "norm", "out_proj"});
  const Names shifted{"_layernorm.weight", ".q_norm.weight", ".k_norm.weight", "model.norm.weight"};
  const DecoderTraits hybrid{.qk_norm = QkNorm::kEachHead,
                             .reads_partial_rotary = true,
                             .norms_add_one = true,
                             .delta_net = DecoderTraits::DeltaNet::kSeparate,
                             .has_output_gate = true};
  DecoderTraits by_key_head = hybrid;
  by_key_head.delta_net = DecoderTraits::DeltaNet::kByKeyHead;
  const Family next{.name = "qwen3_next",
                    .defaults = R"({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_attention_heads": 16, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06, "rope_theta": 10000.0, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "num_key_value_heads": 2, "head_dim": 256,
        "attention_bias": false, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "num_experts": 512, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts_per_tok": 10,
        "norm_topk_prob": true})",
                    .router = router,
                    .decoder = by_key_head,
                    .tensors = {.modules = qwen3.tensors.modules + shared_expert + delta_net +
                                           under("linear_attn", {"in_proj_ba", "in_proj_qkvz"}),
                                .required = {}},
                    .mlx = MlxTraits{.can_tie = true,
                                     .shifted = shifted,
                                     .needs = R"({"full_attention_interval": 4})"},
                    .gguf = GgufTraits{"qwen3next"}};

  // Qwen3.6 has this type too.
  const Family qwen3_5{
      .name = "qwen3_5_moe",
      .defaults = R"({
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
        "partial_rotary_factor": 0.25})",
      .router = RouterTraits{},
      .decoder = hybrid,
      .tensors = {.modules =
                      normed + shared_expert + delta_net +
                      under("linear_attn", {"in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z"}),
                  .required = {},
                  .root = "language_model."},
      .mlx = MlxTraits{.can_tie = true,
                       .shifted = shifted,
                       .needs = R"({"full_attention_interval": 4, "rope_parameters": null})",
                       .text_type = "qwen3_5_moe_text"},
      .gguf = GgufTraits{.architecture = "qwen35moe", .tiles_value_heads = true}};

  DecoderTraits streams = hybrid;
  streams.residual = DecoderTraits::Residual::kHyperConnections;
  streams.reads_output_gate_type = streams.has_indexer = true;
  const Family qwen4{
      .name = "qwen4_moe",
      .defaults = R"({
        "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10,
        "norm_topk_prob": true, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
        "ngram_size": 3, "heads_per_ngram": 8, "indexer_n_heads": 4, "indexer_kv_heads": 1,
        "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4,
        "make_ngram_vocab_size_divisible_by": 128})",
      .router = router,
      .decoder = streams,
      .tensors = qwen3_5.tensors,
      // No release of mlx-lm has this family, so the names are mlx-vlm's.
      .mlx = MlxTraits{
          .can_tie = true,
          .shifted = {"_layernorm.weight", ".q_norm.weight", ".k_norm.weight", ".hc_norm.weight",
                      ".norm_key.weight", ".norm_query.weight", ".norm_conv.weight"},
          .shift_varies = true,
          .needs = R"({"split_ngram_parts": 512})",
          .text_type = "qwen4_moe_text"}};
  Family preview = qwen4.renamed("qwen4_exp");
  preview.mlx->text_type =
      "qwen4_exp_text";  // NOLINT(*-unchecked-optional-access): it is set above
  preview.gguf = GgufTraits{.architecture = "qwen4exp",
                            .assumes = R"({"output_gate_type": "sigmoid"})",
                            .tiles_value_heads = true};
  return {qwen2, qwen3, vision, next, qwen3_5, qwen4, preview};
}

}  // namespace switchglu::models
