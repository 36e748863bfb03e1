#include "bench/random_model.h"

#include <fmt/format.h>

#include <cmath>

#include "core/json.h"
#include "core/random.h"
#include "families/model_spec.h"
#include "testing/synthetic.h"

namespace switchglu::bench {

Model random_model(std::string_view config, const ModelFormats& formats,
                   const ModelOptions& options) {
  constexpr float kEmbeddingDeviation = 16;
  const ModelConfig settings(Json::parse(config, "config.json"));
  const ModelSpec model(settings);
  const TensorMap& tensors = model.family.tensors;
  const auto& attention = std::get<AttentionSpec>(model.layers.front().mixer);
  const int experts = settings.experts().value_or(1);
  const int intermediate_size =
      settings.find({"moe_intermediate_size", "intermediate_size"}).count(kMaxWidth);

  SyntheticWeights weights;
  Random seeds(0);
  const auto add_matrix = [&](const std::string& name, const Format& format, int rows, int columns,
                              bool has_bias = false, float gain = 1) {
    weights.add_projection(name, {format, 1, rows, columns, has_bias}, seeds.bits(), false, gain);
  };
  const auto add_factors = [&](const std::string& name, int count) {
    weights.add_factors(name, formats.dtype, count, seeds.bits());
  };
  add_matrix("model.embed_tokens", formats.others, model.vocab_size, model.hidden_size, false,
             kEmbeddingDeviation * std::sqrt(static_cast<float>(model.hidden_size)));
  add_matrix("lm_head", formats.others, model.vocab_size, model.hidden_size);
  add_factors("model.norm.weight", model.hidden_size);

  // The model leaves the tensors under this name alone.
  const std::string each = "each";
  add_factors(each + ".input_layernorm.weight", model.hidden_size);
  add_factors(each + ".post_attention_layernorm.weight", model.hidden_size);
  const std::string mixer = each + ".self_attn.";
  add_matrix(mixer + "q_proj", formats.others, attention.query_size(), model.hidden_size,
             attention.needs_qkv_bias);
  add_matrix(mixer + "k_proj", formats.others, attention.kv_size(), model.hidden_size,
             attention.needs_qkv_bias);
  add_matrix(mixer + "v_proj", formats.others, attention.kv_size(), model.hidden_size,
             attention.needs_qkv_bias);
  add_matrix(mixer + "o_proj", formats.others, model.hidden_size, attention.query_size(),
             attention.needs_output_bias);
  if (attention.has_sinks) add_factors(mixer + "sinks", attention.heads.num_heads);
  if (attention.qk_norm != QkNorm::kNone) {
    const bool each_head = attention.qk_norm == QkNorm::kEachHead;
    add_factors(mixer + "q_norm.weight",
                each_head ? attention.heads.head_dim : attention.query_size());
    add_factors(mixer + "k_norm.weight",
                each_head ? attention.heads.head_dim : attention.kv_size());
  }
  add_glu(weights, each + "." + tensors.experts,
          make_glu_spec(formats.experts, experts, model.hidden_size, intermediate_size,
                        settings.has_bias(tensors.experts + ".down_proj")),
          seeds.bits());
  const Format floats = make_format("none", 0, 0, formats.dtype);
  if (const Json shared = settings.find({"shared_expert_intermediate_size"})) {
    add_glu(weights, each + ".mlp.shared_expert",
            make_glu_spec(formats.experts, 1, model.hidden_size, shared.count(kMaxWidth)),
            seeds.bits(), false);
    add_matrix(each + ".mlp.shared_expert_gate", floats, 1, model.hidden_size);
  }

  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    weights.add_alias(fmt::format("model.layers.{}", layer), each);
    add_matrix(fmt::format("model.layers.{}.{}", layer, tensors.router), floats, experts,
               model.hidden_size, settings.has_bias(tensors.router));
  }
  return Model::from_weights(weights.weights(), config, options);
}

}  // namespace switchglu::bench
