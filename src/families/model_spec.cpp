#include "families/model_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ops/hyper_connection.h"
#include "ops/norm.h"
#include "switchglu/plan.h"

namespace switchglu {

namespace {

constexpr std::string_view kOtherWays =
    ". The vLLM plug-in (SWITCHGLU_VLLM=1) and switchglu.from_pretrained run the experts of other "
    "families";

/// Gives the layers that `ple_layer_ids` counts from 1 their n-gram embeddings.
void read_ngrams(const ModelConfig& config, ModelSpec& model) {
  const Json ids = config.find({"ple_layer_ids"});
  if (ids.is_empty()) return;
  const Json ends = config.find({"eos_token_id"});
  const Json end = ends.is_list() && !ends.is_empty() ? ends.elements().front() : ends;
  if (!end.is_number() || end.integer() < 0) end.reject("a token, at which the n-grams restart");
  constexpr int kMaxSize = 8;
  constexpr int kMaxHeadsPerSize = 64;
  const NgramSpec spec{
      config.find_or_default("ngram_size").count(kMaxSize),
      config.find_or_default("heads_per_ngram").count(kMaxHeadsPerSize),
      config.find({"ple_embed_dim"}).count(kMaxWidth, model.hidden_size),
      config.find_or_default("ple_conv_kernel_size").count(kMaxTaps),
      end.integer(),
      config.find_or_default("make_ngram_vocab_size_divisible_by").count(INT32_MAX)};
  if (spec.longest < 2) config.setting({"ngram_size"}).reject("at least 2");
  if (spec.columns % (spec.heads() * kHiddenVector) != 0) {
    config.find({"ple_embed_dim"})
        .reject(fmt::format("a multiple of {} for each of {} heads", kHiddenVector, spec.heads()));
  }
  for (const Json& id : ids.elements())
    model.layers[id.count(static_cast<int>(model.layers.size())) - 1].ngrams = spec;
}

/// Reads what goes with Gemma's sandwich norms.
void read_gemma(const ModelConfig& config, ModelSpec& model) {
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) {
    if (const Json value = config.find_or_default(key); !value.is_empty())
      value.reject("0, as in the models that have experts");
  }
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden_size));
  model.logit_cap = static_cast<float>(config.find({"final_logit_softcapping"}).positive(0));
  const bool has_experts = config.setting({"enable_moe_block"}).flag(false);
  for (LayerSpec& layer : model.layers) {
    layer.feed_forward = MlpSpec{};
    if (has_experts) {
      layer.feed_forward = ParallelSpec{config.find({"num_experts"}).count(kMaxExperts),
                                        config.find({"top_k_experts"}).count(kMaxTopK)};
    }
  }
}

}  // namespace

ModelSpec::ModelSpec(const ModelConfig& config, const std::function<bool(int layer)>& is_dense)
    : family(config.family_with([](const Family& each) { return each.decoder.has_value(); },
                                kOtherWays)),
      hidden_size(config.find({"hidden_size"}).count(kMaxHiddenSize)) {
  const DecoderTraits traits = family.decoder.value_or(DecoderTraits{});
  const auto has_module = [&](std::string_view name) {
    return std::ranges::count(family.tensors.modules, name) > 0;
  };
  if (hidden_size % kHiddenVector != 0)
    config.find({"hidden_size"}).reject(fmt::format("a multiple of {}", kHiddenVector));
  vocab_size = config.find({"vocab_size"}).count(kMaxWidth);
  norm_epsilon = static_cast<float>(config.setting({"rms_norm_eps"}).positive());

  const int trained = config.find({"max_position_embeddings"}).count(INT32_MAX);
  for (const auto& mixer : read_mixers(config, hidden_size, trained, ropes)) {
    if (const auto* attention = std::get_if<AttentionSpec>(&mixer))
      window = std::min(window, attention->window);
    LayerSpec layer{mixer,
                    MoeSpec{config.experts(), has_module("mlp.shared_expert.down_proj") ||
                                                  has_module("mlp.shared_experts.down_proj")}};
    if (is_dense && is_dense(static_cast<int>(layers.size()))) layer.feed_forward = MlpSpec{};
    layers.push_back(layer);
  }
  const double stretched = std::ranges::max(ropes, {}, &RopeSpec::context).context;
  context_length =
      static_cast<int>(std::min<double>(std::max<double>(trained, stretched), kMaxContext));

  if (traits.reads_multipliers) {
    const auto multiplier = [&](std::string_view key) {
      return static_cast<float>(config.setting({key}).positive(1));
    };
    embedding_scale = multiplier("embedding_multiplier");
    residual_scale = multiplier("residual_multiplier");
    logit_scale = 1 / multiplier("logits_scaling");
  }
  residual = traits.residual;
  if (residual == Residual::kSandwich) read_gemma(config, *this);
  if (residual == Residual::kHyperConnections) {
    streams = config.find_or_default("hc_count").count(kMaxStreams);
    low_rank = config.find_or_default("hc_lowrank").count(kMaxWidth);
    read_ngrams(config, *this);
  }
}

std::optional<ModelSpec> ModelSpec::mtp_head() const {
  const auto attends = std::ranges::find_if(layers, [](const LayerSpec& layer) {
    return std::holds_alternative<AttentionSpec>(layer.mixer);
  });
  if (attends == layers.end() || window < kMaxContext || residual == Residual::kSandwich)
    return std::nullopt;
  ModelSpec head = *this;
  head.layers = {{attends->mixer, layers.back().feed_forward}};
  return head;
}

}  // namespace switchglu
