#include "bench/random_model.h"

#include <fmt/format.h>

#include <cmath>

#include "checkpoint/names.h"
#include "core/json.h"
#include "core/random.h"
#include "families/model_spec.h"
#include "testing/synthetic.h"

namespace switchglu::bench {

namespace {

class RandomWeights {
 public:
  RandomWeights(const ModelConfig& settings, const ModelSpec& model, const ModelFormats& formats)
      : settings_(settings), model_(model), formats_(formats) {
    constexpr float kEmbeddingDeviation = 16;
    const int hidden_size = model.hidden_size;
    add_matrix(
        "model.embed_tokens", formats.others, {model.vocab_size, hidden_size},
        kEmbeddingDeviation * std::sqrt(static_cast<float>(hidden_size)) / model.embedding_scale);
    if (!settings.ties_embeddings())
      add_matrix("lm_head", formats.others, {model.vocab_size, hidden_size});
    add_experts();
    const auto layers = static_cast<int>(model.layers.size());
    for (int layer = 0; layer < layers; ++layer) add_layer(layer);
    for (const TensorSpec& tensor : model.tensors(layers)) add("model." + tensor.name, tensor);
  }

  [[nodiscard]] const Weights& get() const { return weights_.weights(); }

 private:
  struct Size {
    int rows, columns;
    bool has_bias = false;
  };

  void add_matrix(const std::string& name, const Format& format, const Size& size, float gain = 1) {
    const bool fits = format.group_size == 0 || size.columns % format.group_size == 0;
    weights_.add_projection(name,
                            {fits ? format : floats_, 1, size.rows, size.columns, size.has_bias},
                            seeds_.bits(), false, gain);
  }

  void add(const std::string& name, const TensorSpec& tensor) {
    if (tensor.kind == TensorSpec::Kind::kMatrix)
      return add_matrix(name, formats_.others, {tensor.rows, tensor.columns, tensor.needs_bias});
    const Shape shape = tensor.kind == TensorSpec::Kind::kTaps
                            ? Shape{tensor.rows, 1, tensor.columns}
                            : Shape{tensor.rows};
    weights_.add_factors(name, formats_.dtype, shape, seeds_.bits());
  }

  void add_glu(const std::string& name, int experts, int intermediate_size, bool has_bias = false) {
    switchglu::add_glu(
        weights_, name,
        make_glu_spec(formats_.experts, experts, model_.hidden_size, intermediate_size, has_bias),
        seeds_.bits(), name.ends_with(tensors_.experts));
  }

  /// The model leaves the tensors under this name alone.
  static constexpr std::string_view kEach = "each";

  void add_experts() {
    const int width =
        settings_.find({"moe_intermediate_size", "intermediate_size"}).count(kMaxWidth);
    add_glu(join_name(kEach, tensors_.experts), experts_, width,
            settings_.has_bias(tensors_.experts + ".down_proj"));
    if (const Json shared = settings_.find({"shared_expert_intermediate_size"})) {
      add_glu(join_name(kEach, "mlp.shared_expert"), 1, shared.count(kMaxWidth));
      add_matrix(join_name(kEach, "mlp.shared_expert_gate"), floats_, {1, model_.hidden_size});
    }
    if (settings_.has_shared("mlp.shared_experts.down_proj"))
      add_glu(join_name(kEach, "mlp.shared_experts"), 1,
              width * settings_.find({"n_shared_experts"}).count(kMaxTopK));
    if (std::holds_alternative<ParallelSpec>(model_.layers.front().feed_forward))
      add_glu(join_name(kEach, "mlp"), 1, settings_.find({"intermediate_size"}).count(kMaxWidth));
  }

  void add_layer(int layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    weights_.add_alias(name, kEach);
    for (const TensorSpec& tensor : model_.tensors(layer)) {
      if (tensor.name == tensors_.router) continue;
      if (tensor.kind != TensorSpec::Kind::kMatrix) {
        add(join_name(name, tensor.name), tensor);
        continue;
      }
      // Matrices of one shape are made once.
      const std::string original =
          fmt::format("{}x{}_{}", tensor.rows, tensor.columns, tensor.name);
      if (!get().contains(original + ".weight")) add(original, tensor);
      weights_.add_alias(join_name(name, tensor.name), original);
    }
    const std::string router = join_name(name, tensors_.router);
    add_matrix(router, floats_,
               {experts_, model_.hidden_size, settings_.has_bias(tensors_.router)});
    if (tensors_.has_selection_bias)
      weights_.add_copy(join_name(router, kSelectionBias), DType::kFloat32, {experts_},
                        std::vector<float>(experts_).data());
    if (const auto& ngrams = model_.layers[layer].ngrams)
      add_ngram_table(name + ".ple.ple_embedding", *ngrams);
  }

  /// It is far smaller than a real one, and so lies in memory.
  void add_ngram_table(const std::string& name, const NgramSpec& spec) {
    constexpr int kHeadRows = 10'007;
    const auto add_constants = [&](const char* suffix, int count, const auto& value) {
      std::vector<std::int64_t> values(count);
      for (int i = 0; i < count; ++i) values[i] = value(i);
      weights_.add_copy(join_name(name, suffix), DType::kInt64, {count}, values.data());
    };
    add_constants("layer_multipliers", spec.longest,
                  [&](int) { return static_cast<std::int64_t>(seeds_.bits() >> 24 | 1); });
    add_constants("ngram_heads_vocab_sizes", spec.heads(), [](int) { return +kHeadRows; });
    add_constants("ngram_heads_offsets", spec.heads(), [](int head) { return head * kHeadRows; });
    add_matrix(name + ".ngram_embedding", floats_,
               {spec.heads() * kHeadRows, spec.columns / spec.heads()});
  }

  const ModelConfig& settings_;
  const ModelSpec& model_;
  const ModelFormats& formats_;
  const TensorMap& tensors_ = model_.family.tensors;
  const Format floats_ = make_format("none", 0, 0, formats_.dtype);
  const int experts_ = settings_.experts().value_or(1);
  SyntheticWeights weights_;
  Random seeds_{0};
};

}  // namespace

Model random_model(std::string_view config, const ModelFormats& formats,
                   const ModelOptions& options) {
  const ModelConfig settings(Json::parse(config, "config.json"));
  const ModelSpec model(settings);
  return Model::from_weights(RandomWeights(settings, model, formats).get(), config, options);
}

}  // namespace switchglu::bench
