#include "bench/random_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/names.h"
#include "core/json.h"
#include "core/random.h"
#include "families/model_spec.h"
#include "testing/synthetic.h"

namespace switchglu::bench {

namespace {

/// Returns how many layers at the start have no experts.
int count_dense_layers(const ModelConfig& settings) {
  const Json count = settings.setting({"first_k_dense_replace"});
  return count ? count.integer() : 0;
}

class RandomWeights {
 public:
  RandomWeights(const ModelConfig& settings, const ModelSpec& model, const ModelFormats& formats)
      : settings_(settings), model_(model), formats_(formats) {
    const int hidden_size = model.hidden_size;
    add_matrix(
        "model.embed_tokens", formats.others, {model.vocab_size, hidden_size},
        embedding_deviation_ * std::sqrt(static_cast<float>(hidden_size)) / model.embedding_scale);
    if (!settings.ties_embeddings())
      add_matrix("lm_head", formats.others, {model.vocab_size, hidden_size});
    add_experts();
    const auto layers = static_cast<int>(model.layers.size());
    for (int layer = 0; layer < layers; ++layer)
      add_layer(fmt::format("model.layers.{}", layer), model, layer, layer < dense_layers_);
    const std::optional<ModelSpec> mtp_head = model.mtp_head();
    if (mtp_head && !settings.find({"mtp_num_hidden_layers"}).is_empty()) add_mtp_head(*mtp_head);
    for (const TensorSpec& tensor : model.tensors(layers)) add("model." + tensor.name, tensor);
    if (settings.ties_embeddings()) untie_head("model." + model.tensors(layers).front().name);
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

  void add_values(const std::string& name, const std::vector<float>& values) {
    std::vector<std::byte> stored(values.size() * size_of(formats_.dtype));
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      write_float(stored.data(), formats_.dtype, i, values[i]);
    weights_.add_copy(name, formats_.dtype, {std::ssize(values)}, stored.data());
  }

  /// A tied head would predict each token to follow itself, with logits far past any soft cap.
  /// Random signs in the final norm prevent that, and its size makes the logits about 1.
  void untie_head(const std::string& norm) {
    const float size = model_.embedding_scale / embedding_deviation_ /
                       std::sqrt(static_cast<float>(model_.hidden_size));
    std::vector<float> values(get().at(norm).shape.elements());
    for (float& value : values) value = seeds_.below(2) == 0 ? size : -size;
    add_values(norm, values);
  }

  void add(const std::string& name, const TensorSpec& tensor) {
    // Random factors of the whole residual would compound from layer to layer.
    if (tensor.name == "layer_scalar") {
      add_values(name, {1});
    } else if (tensor.kind == TensorSpec::Kind::kMatrix) {
      // With less, a hyper-connection's gates and injections would hardly differ from constants.
      const float gain = name.find("_hyper_connection.") != std::string::npos ? 4 : 1;
      add_matrix(name, formats_.others, {tensor.rows, tensor.columns, tensor.needs_bias}, gain);
    } else {
      const Shape shape = tensor.kind == TensorSpec::Kind::kTaps
                              ? Shape{tensor.rows, 1, tensor.columns}
                              : Shape{tensor.rows};
      weights_.add_factors(name, formats_.dtype, shape, seeds_.bits());
    }
  }

  void add_glu(const std::string& name, int experts, int intermediate_size, bool has_bias = false) {
    switchglu::add_glu(
        weights_, name,
        make_glu_spec(formats_.experts, experts, model_.hidden_size, intermediate_size, has_bias),
        seeds_.bits(), name.ends_with(tensors_.experts));
  }

  // The model leaves the tensors under these names alone.
  static constexpr std::string_view kEach = "each";
  static constexpr std::string_view kDense = "dense";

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
    if (is_parallel_ || dense_layers_ > 0)
      add_glu(join_name(kDense, "mlp"), 1, settings_.find({"intermediate_size"}).count(kMaxWidth));
  }

  void add_mtp_head(const ModelSpec& head) {
    add_layer("mtp.layers.0", head, 0, false);
    for (const auto& list : {head.mtp_input_tensors(MtpNames::kQwen3), head.tensors(1)}) {
      for (const TensorSpec& tensor : list) add("mtp." + tensor.name, tensor);
    }
  }

  void add_layer(const std::string& name, const ModelSpec& model, int layer, bool is_dense) {
    if (is_parallel_ || is_dense) weights_.add_alias(name, kDense);
    if (!is_dense) add_moe(name);
    for (const TensorSpec& tensor : model.tensors(layer)) {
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
    if (const auto& ngrams = model.layers[layer].ngrams)
      add_ngram_table(name + ".ple.ple_embedding", *ngrams);
  }

  void add_moe(const std::string& layer) {
    weights_.add_alias(layer, kEach);
    const std::string router = join_name(layer, tensors_.router);
    add_matrix(router, floats_, {experts_, model_.hidden_size});
    // A random bias would favour some experts.
    if (settings_.has_bias(tensors_.router))
      add_values(router + ".bias", std::vector<float>(experts_));
    if (tensors_.has_selection_bias)
      weights_.add_copy(join_name(layer, tensors_.selection_bias), DType::kFloat32, {experts_},
                        std::vector<float>(experts_).data());
  }

  /// It is far smaller than a real one, and so lies in memory.
  void add_ngram_table(const std::string& name, const NgramSpec& spec) {
    constexpr int kHeadRows = 10'007;
    const int head_columns = spec.columns / spec.heads();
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
               {round_up(spec.heads() * kHeadRows, spec.row_multiple), head_columns});
  }

  const ModelConfig& settings_;
  const ModelSpec& model_;
  const ModelFormats& formats_;
  const TensorMap& tensors_ = model_.family.tensors;
  const Format floats_ = make_format("none", 0, 0, formats_.dtype);
  const int experts_ = settings_.experts().value_or(1);
  const bool is_parallel_ =
      std::holds_alternative<ParallelSpec>(model_.layers.front().feed_forward);
  const int dense_layers_ = count_dense_layers(settings_);
  /// The layers have the same weights, so what they add grows in step with their number.
  const float embedding_deviation_ = std::max(16.0F, static_cast<float>(model_.layers.size()) - 32);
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
