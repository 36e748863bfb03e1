#include "bench/random_model.h"

#include <fmt/format.h>

#include <cmath>

#include "core/random.h"
#include "formats/synthetic.h"
#include "model/architecture.h"
#include "model/settings.h"

namespace switchglu::bench {

Model random_model(std::string_view config, const ModelFormats& formats,
                   const ModelOptions& options) {
  constexpr float kEmbeddingDeviation = 16;
  const Config settings = Config::of_model(Json::parse(config, "config.json"));
  const model::Architecture model(settings);
  const int experts = settings.experts().value_or(1);
  const int width =
      model::read_count(settings.find({"moe_intermediate_size", "intermediate_size"}), kMaxWidth);
  const bool has_biases = settings.required_parts().biases;

  SyntheticWeights weights;
  Random seeds(0);
  const auto add_matrix = [&](const std::string& name, const Format& format, int rows, int columns,
                              bool has_bias = false, float gain = 1) {
    weights.add_projection(name, {format, 1, rows, columns, has_bias}, seeds.bits(), false, gain);
  };
  const auto add_factors = [&](const std::string& name, int count) {
    weights.add_factors(name, formats.dtype, count, seeds.bits());
  };
  add_matrix("model.embed_tokens", formats.others, model.vocabulary, model.hidden, false,
             kEmbeddingDeviation * std::sqrt(static_cast<float>(model.hidden)));
  add_matrix("lm_head", formats.others, model.vocabulary, model.hidden);
  add_factors("model.norm.weight", model.hidden);

  // The model leaves the tensors under this name alone.
  const std::string each = "each";
  add_factors(each + ".input_layernorm.weight", model.hidden);
  add_factors(each + ".post_attention_layernorm.weight", model.hidden);
  const std::string attention = each + ".self_attn.";
  add_matrix(attention + "q_proj", formats.others, model.query_columns(), model.hidden,
             model.needs_qkv_bias);
  add_matrix(attention + "k_proj", formats.others, model.key_columns(), model.hidden,
             model.needs_qkv_bias);
  add_matrix(attention + "v_proj", formats.others, model.key_columns(), model.hidden,
             model.needs_qkv_bias);
  add_matrix(attention + "o_proj", formats.others, model.hidden, model.query_columns(),
             model.needs_output_bias);
  if (model.has_sinks) add_factors(attention + "sinks", model.heads.queries);
  if (model.head_norm != model::HeadNorm::kNone) {
    const bool each_head = model.head_norm == model::HeadNorm::kEachHead;
    add_factors(attention + "q_norm.weight", each_head ? model.heads.size : model.query_columns());
    add_factors(attention + "k_norm.weight", each_head ? model.heads.size : model.key_columns());
  }
  add_glu(weights, each + ".mlp.switch_mlp",
          make_glu_spec(formats.experts, experts, model.hidden, width, has_biases), seeds.bits());
  const Format floats = make_format("none", 0, 0, formats.dtype);
  if (const Json shared = settings.find({"shared_expert_intermediate_size"})) {
    add_glu(weights, each + ".mlp.shared_expert",
            make_glu_spec(formats.experts, 1, model.hidden, model::read_count(shared, kMaxWidth)),
            seeds.bits(), false);
    add_matrix(each + ".mlp.shared_expert_gate", floats, 1, model.hidden);
  }

  for (int layer = 0; layer < model.layers(); ++layer) {
    weights.add_alias(fmt::format("model.layers.{}", layer), each);
    add_matrix(fmt::format("model.layers.{}.mlp.gate", layer), floats, experts, model.hidden,
               has_biases);
  }
  return Model::from_weights(weights.weights(), config, options);
}

}  // namespace switchglu::bench
