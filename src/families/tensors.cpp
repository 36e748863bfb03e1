// The tensors that each part of a model has. The loader and the random model both go by this list.

#include <fmt/format.h>

#include <utility>

#include "families/model_spec.h"

namespace switchglu {

namespace {

using enum TensorSpec::Kind;

class TensorList {
 public:
  explicit TensorList(const ModelSpec& model) : model_(model) {}

  void add(const AttentionSpec& spec) {
    const auto projection = [&](const char* name, int rows) {
      add("self_attn", {{name, kMatrix, rows, hidden_, spec.needs_qkv_bias}});
    };
    projection("q_proj", spec.q_proj_size());
    projection("k_proj", spec.kv_size());
    if (!spec.values_are_keys) projection("v_proj", spec.kv_size());
    add("self_attn", {{"o_proj", kMatrix, hidden_, spec.query_size(), spec.needs_output_bias}});
    if (spec.qk_norm != QkNorm::kNone) {
      const bool is_shared = spec.qk_norm == QkNorm::kEachHead;
      add("self_attn",
          {{"q_norm.weight", kNorm, is_shared ? spec.heads.head_dim : spec.query_size()},
           {"k_norm.weight", kNorm, is_shared ? spec.heads.head_dim : spec.kv_size()}});
    }
    if (spec.has_sinks) add("self_attn", {{"sinks", kValues, spec.heads.num_heads}});
    if (const auto& index = spec.index) {
      const int queries = index->heads * index->head_dim;
      if (spec.splits_indexer) {
        add("self_attn.indexer",
            {{"q_proj", kMatrix, queries, hidden_}, {"k_proj", kMatrix, index->head_dim, hidden_}});
      } else {
        add("self_attn.indexer", {{"index_qk_proj", kMatrix, queries + index->head_dim, hidden_}});
      }
      add("self_attn.indexer", {{"q_layernorm.weight", kNorm, index->head_dim},
                                {"k_layernorm.weight", kNorm, index->head_dim}});
    }
  }

  void add(const DeltaNetSpec& spec) {
    const DeltaHeads& heads = spec.heads;
    if (spec.is_by_key_head) {
      add("linear_attn", {{"in_proj_qkvz", kMatrix, heads.channels() + heads.value_size(), hidden_},
                          {"in_proj_ba", kMatrix, 2 * heads.value_heads, hidden_}});
    } else {
      add("linear_attn", {{"in_proj_qkv", kMatrix, heads.channels(), hidden_},
                          {"in_proj_z", kMatrix, heads.value_size(), hidden_},
                          {"in_proj_b", kMatrix, heads.value_heads, hidden_},
                          {"in_proj_a", kMatrix, heads.value_heads, hidden_}});
    }
    add("linear_attn", {{"conv1d.weight", kTaps, heads.channels(), spec.taps},
                        {"A_log", kValues, heads.value_heads},
                        {"dt_bias", kValues, heads.value_heads},
                        {"norm.weight", kValues, heads.value_dim},
                        {"out_proj", kMatrix, hidden_, heads.value_size()}});
  }

  void add(const NgramSpec& spec) {
    add("ple", {{"key_proj", kMatrix, residual_size_, spec.columns},
                {"value_proj", kMatrix, hidden_, spec.columns},
                {"norm_key.weight", kNorm, residual_size_},
                {"norm_query.weight", kNorm, residual_size_},
                {"norm_conv.weight", kNorm, residual_size_},
                {"conv1d.weight", kTaps, residual_size_, spec.taps}});
  }

  void add_norms(std::initializer_list<const char*> modules) {
    for (const char* module : modules) add(module, {{"weight", kNorm, hidden_}});
  }

  void add_sandwich(const LayerSpec& layer) {
    add_norms({"pre_feedforward_layernorm", "post_feedforward_layernorm"});
    tensors.push_back({"layer_scalar", kValues, 1});
    const auto* parallel = std::get_if<ParallelSpec>(&layer.feed_forward);
    if (parallel == nullptr) return;
    add_norms({"pre_feedforward_layernorm_2", "post_feedforward_layernorm_1",
               "post_feedforward_layernorm_2"});
    add("router", {{"proj", kMatrix, parallel->experts, hidden_},
                   {"scale", kValues, hidden_},
                   {"per_expert_scale", kValues, parallel->experts}});
  }

  void add_hyper_connection(const char* module, bool injects) {
    add(module, {{"hc_norm.weight", kNorm, residual_size_},
                 {"input_mix_weight_down", kMatrix, model_.low_rank, residual_size_},
                 {"input_mix_weight_up", kMatrix, residual_size_, model_.low_rank}});
    if (injects) add(module, {{"block_inject_weight", kMatrix, model_.streams, residual_size_}});
  }

  std::vector<TensorSpec> tensors;

 private:
  void add(std::string_view module, std::initializer_list<TensorSpec> children) {
    for (TensorSpec tensor : children) {
      tensor.name = fmt::format("{}.{}", module, tensor.name);
      tensors.push_back(std::move(tensor));
    }
  }

  const ModelSpec& model_;
  const int hidden_ = model_.hidden_size;
  const int residual_size_ = model_.streams * hidden_;
};

}  // namespace

std::vector<TensorSpec> ModelSpec::tensors(int layer) const {
  TensorList list(*this);
  const bool has_streams = residual == Residual::kHyperConnections;
  if (layer == std::ssize(layers)) {
    has_streams ? list.add_hyper_connection("hyper_connection_mixer", false)
                : list.add_norms({"norm"});
    return list.tensors;
  }
  const LayerSpec& spec = layers[layer];
  std::visit([&](const auto& mixer) { list.add(mixer); }, spec.mixer);
  if (spec.ngrams) list.add(*spec.ngrams);
  if (has_streams) {
    list.add_hyper_connection("attn_hyper_connection", true);
    list.add_hyper_connection("mlp_hyper_connection", true);
  } else {
    list.add_norms({"input_layernorm", "post_attention_layernorm"});
  }
  if (residual == Residual::kSandwich) list.add_sandwich(spec);
  return list.tensors;
}

std::vector<TensorSpec> ModelSpec::mtp_input_tensors(MtpNames names) const {
  const bool is_qwen = names != MtpNames::kDeepSeek;
  std::vector<TensorSpec> list{
      {is_qwen ? "pre_fc_norm_embedding.weight" : "enorm.weight", kNorm, hidden_size},
      {is_qwen ? "pre_fc_norm_hidden.weight" : "hnorm.weight", kNorm, streams * hidden_size}};
  if (names == MtpNames::kQwen4) {
    for (const char* name : {"fc_embedding", "fc_hidden"})
      list.push_back({name, kMatrix, hidden_size, hidden_size});
  } else {
    list.push_back({is_qwen ? "fc" : "eh_proj", kMatrix, hidden_size, 2 * hidden_size});
  }
  return list;
}

}  // namespace switchglu
