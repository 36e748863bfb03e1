// From a GGUF file's metadata to a config.json.

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/model.h"
#include "core/floats.h"
#include "core/refuse.h"
#include "families/model_spec.h"
#include "switchglu/plan.h"

namespace switchglu::gguf {
namespace {

using nlohmann::json;
using Renaming = std::pair<const char*, const char*>;

/// The keys under the architecture's name whose values mean the same in config.json.
constexpr auto kSettings = std::to_array<Renaming>({
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.causal", "is_causal"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {"attention.scale", "attention_multiplier"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"rope.freq_base", "rope_theta"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"full_attention_interval", "full_attention_interval"},
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"hyper_connection.count", "hc_count"},
    {"hyper_connection.low_rank", "hc_lowrank"},
    {"attention.indexer.head_count", "indexer_n_heads"},
    {"attention.indexer.key_length", "indexer_head_dim"},
    {"attention.indexer.top_k", "indexer_budget"},
    {"ple.ngram_size", "ngram_size"},
    {"ple.heads_per_ngram", "heads_per_ngram"},
    {"ple.conv_kernel", "ple_conv_kernel_size"},
});

constexpr auto kRopeScaling = std::to_array<Renaming>({
    {"type", "rope_type"},
    {"factor", "factor"},
    {"original_context_length", "original_max_position_embeddings"},
    {"yarn_truncate", "truncate"},
    {"yarn_attn_factor", "attention_factor"},
    {"yarn_beta_fast", "beta_fast"},
    {"yarn_beta_slow", "beta_slow"},
});

constexpr auto kSampling = std::to_array<Renaming>({{"temp", "temperature"},
                                                    {"top_k", "top_k"},
                                                    {"top_p", "top_p"},
                                                    {"min_p", "min_p"},
                                                    {"penalty_repeat", "repetition_penalty"}});

/// Parts of the keys of features that would change the function, and that no family here has.
constexpr std::array kUnsupported{
    "attn_logit_softcapping", "router_logit_softcapping", "swiglu_clamp", "hadamard", "alibi",
    "yarn_log_multiplier"};

/// A file states only one or two of a model's end tokens, and llama.cpp knows the others by their
/// spelling. gpt-oss's <|end|> ends a message, but not the answer.
constexpr std::array kEndTokens{
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "</s>",  "<|return|>", "<|call|>",
    "<|user|>",   "[e~[",          "<|observation|>", "<eos>", "<turn|>",    "<|tool_response>"};

std::string dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

json keys_where(const json& metadata, bool is_of_tokenizer) {
  json chosen = json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with("tokenizer.") == is_of_tokenizer) chosen[key] = value;
  }
  return chosen;
}

class ConfigWriter {
 public:
  explicit ConfigWriter(const Files& files)
      : files_(files),
        checked_(Json::parse(dump(keys_where(files.metadata, false)), files.name)),
        prefix_(checked_["general.architecture"].string() + "."),
        family_(find_family()) {}

  json write() {
    config_ = json::parse(family_.gguf.value_or(GgufTraits{}).assumes);
    config_.update({{"model_type", family_.name}, {"is_gguf", true}});
    check_supported();
    copy(prefix_, kSettings, config_);
    const Json drafts = own("nextn_predict_layers");
    layers_ =
        own("block_count").count(kMaxLayers) - (drafts.is_empty() ? 0 : drafts.count(kMaxLayers));
    config_["num_hidden_layers"] = layers_;
    config_[family_.tensors.experts_key] = own("expert_count").count(kMaxExperts);
    config_[family_.tensors.top_k_key] = own("expert_used_count").count(kMaxTopK);
    if (const Json scoring = own("expert_gating_func"); !scoring.is_empty())
      config_["scoring_func"] = scoring.count(2) == 1 ? "softmax" : "sigmoid";
    add_what_tensors_show();
    add_delta_nets();
    traits_.has_global_heads ? add_global_heads() : add_rope();
    add_generation();
    if (traits_.has_indexer) add_indexer();
    if (!own("ple.layers").is_empty()) add_ngrams();
    return config_;
  }

 private:
  [[nodiscard]] Json own(std::string_view key) const {
    return checked_[prefix_ + std::string(key)];
  }

  [[nodiscard]] const Family& find_family() const {
    if (own("expert_count").is_empty()) {
      refuse("{} holds no experts: it is a dense model or a projector, of the architecture {:.80}",
             files_.name, checked_["general.architecture"].string());
    }
    std::vector<std::string_view> known;
    for (const Family& family : families()) {
      if (!family.gguf) continue;
      if (prefix_ == fmt::format("{}.", family.gguf->architecture)) return family;
      known.push_back(family.gguf->architecture);
    }
    checked_["general.architecture"].reject(fmt::format("one of {}", fmt::join(known, ", ")));
  }

  void check_supported() const {
    for (const auto& [key, value] : checked_.members()) {
      const auto names = [&name = key](const char* part) {
        return name.find(part) != std::string::npos;
      };
      if (std::ranges::any_of(kUnsupported, names) && !value.is_empty())
        value.reject("none, since that is not supported");
    }
    for (const char* key : {"rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"}) {
      if (const Json factor = own(key); factor && factor.number() != 1) factor.reject("1");
    }
  }

  /// llama.cpp writes 0 for a setting that does not apply.
  void copy(const std::string& prefix, std::span<const Renaming> renamings, json& to) const {
    for (const auto& [from, key] : renamings) {
      const json value = files_.metadata.value(prefix + from, json(0));
      if (value != 0) to[key] = value;
    }
  }

  [[nodiscard]] bool has_tensor(std::string_view name) const {
    return files_.tensors.contains(name);
  }

  void add_what_tensors_show() {
    const auto embedding = files_.tensors.find("token_embd.weight");
    if (embedding != files_.tensors.end()) config_["vocab_size"] = embedding->second.outermost;
    config_["tie_word_embeddings"] = !has_tensor("output.weight");
    if (traits_.norms_on_request) config_["use_qk_norm"] = has_tensor("blk.0.attn_q_norm.weight");
  }

  /// Reads a list with a flag for each layer, and for any draft layers after those.
  [[nodiscard]] std::vector<bool> read_flags(const Json& list) const {
    std::vector<bool> flags;
    for (const Json& flag : list.elements()) flags.push_back(!flag.is_empty());
    if (std::ssize(flags) < layers_) list.reject(fmt::format("{} entries", layers_));
    flags.resize(std::max(layers_, 0));
    return flags;
  }

  void add_delta_nets() {
    if (traits_.delta_net == DecoderTraits::DeltaNet::kNone) return;
    config_["linear_value_head_dim"] =
        own("ssm.inner_size").count(INT32_MAX) / own("ssm.time_step_rank").count(INT32_MAX);
    if (const Json list = own("attention.recurrent_layers")) {
      for (const bool is_linear : read_flags(list))
        config_["layer_types"].push_back(is_linear ? "linear_attention" : "full_attention");
    }
  }

  /// Some releases of the converter write only zeros, which leave the family's own ratio.
  void add_indexer() {
    const Json ratios = own("attention.compress_ratios");
    for (const Json& ratio : ratios.is_list() ? ratios.elements() : std::vector{ratios}) {
      if (ratio.is_empty()) continue;
      if (config_.emplace("indexer_compress_ratio", ratio.integer()).first.value() !=
          ratio.integer())
        ratios.reject("one ratio for all the layers that have an indexer");
    }
  }

  void add_ngrams() {
    const std::vector<Json> layers = own("ple.layers").elements();
    const auto table = files_.tensors.find(fmt::format("{}.weight", kNgramTable));
    if (layers.size() != 1 || layers[0].integer() < 0 || layers[0].integer() >= layers_)
      own("ple.layers").reject("one layer, since a file has one n-gram table");
    if (table == files_.tensors.end()) refuse("{} has no {}.weight", files_.name, kNgramTable);
    const std::int64_t heads = (own("ple.ngram_size").count(kMaxWidth) - 1) *
                               std::int64_t{own("ple.heads_per_ngram").count(kMaxWidth)};
    config_.erase("hidden_size_per_layer_input");
    config_.update(
        {{"ple_layer_ids", {layers[0].integer() + 1}},
         {"ple_embed_dim", heads * own("embedding_length_per_layer_input").count(kMaxWidth)},
         {"make_ngram_vocab_size_divisible_by", table->second.outermost}});
    // The n-grams restart at the first of the end tokens.
    json& ends = config_["eos_token_id"];
    ends.insert(ends.begin(), own("ple.eos_token_id").integer());
  }

  void add_rope() {
    const Json type = own("rope.scaling.type");
    if (type && type.string() != "none") {
      copy(prefix_ + "rope.scaling.", kRopeScaling, config_["rope_scaling"]);
    } else {
      config_.erase("rope_scaling");
      // To llama.cpp, a factor without a type is linear. The second key is its former name.
      const Json factor =
          own("rope.scaling.factor") ? own("rope.scaling.factor") : own("rope.scale_linear");
      if (!type && factor && factor.number() != 0)
        config_["rope_scaling"] = {{"rope_type", "linear"}, {"factor", factor.positive()}};
    }
    const Json head_dim = own("attention.key_length");
    const int size = head_dim ? head_dim.count(kMaxHeadDim)
                              : own("embedding_length").count(INT32_MAX) /
                                    own("attention.head_count").count(INT32_MAX);
    config_["head_dim"] = size;
    const int turned = own("rope.dimension_count").count(kMaxHeadDim, size);
    if (traits_.reads_partial_rotary) {
      config_["rotary_dim"] = turned;
    } else if (turned != size) {
      own("rope.dimension_count").reject(fmt::format("{}, a whole head", size));
    }
  }

  /// Returns the share of the pairs that turn. The others' frequencies are divided by 1e30.
  [[nodiscard]] double read_rotary_share() const {
    const auto found = files_.tensors.find("rope_freqs.weight");
    if (found == files_.tensors.end()) refuse("{} has no rope_freqs.weight", files_.name);
    const TensorView factors = found->second.view.value_or(TensorView{nullptr, DType::kUInt8});
    const std::int64_t pairs = is_float(factors.dtype) ? factors.shape.elements() : 0;
    std::int64_t at = 0;
    while (at < pairs && read_float(factors.data, factors.dtype, at) == 1) ++at;
    const std::int64_t turned = at;
    while (at < pairs && read_float(factors.data, factors.dtype, at) > 1e20F) ++at;
    if (turned == 0 || at < pairs)
      refuse("{}: rope_freqs.weight is not some ones and then 1e30", files_.name);
    return static_cast<double>(turned) / static_cast<double>(pairs);
  }

  void add_global_heads() {
    const int sliding_size = own("attention.key_length_swa").count(kMaxHeadDim);
    const int global_size = own("attention.key_length").count(kMaxHeadDim);
    const Json kv_heads = own("attention.head_count_kv");
    const std::vector<bool> slides = read_flags(own("attention.sliding_window_pattern"));
    if (kv_heads.is_list()) static_cast<void>(read_flags(kv_heads));
    config_.update({{"head_dim", sliding_size}, {"num_key_value_heads", 1}});
    for (int layer = 0; layer < layers_; ++layer) {
      config_["layer_types"].push_back(slides[layer] ? "sliding_attention" : "full_attention");
      config_["per_layer_config"][std::to_string(layer)] = {
          {"head_dim", slides[layer] ? sliding_size : global_size},
          {"num_key_value_heads",
           (kv_heads.is_list() ? kv_heads.elements()[layer] : kv_heads).integer()}};
      if (!slides[layer] && has_tensor(fmt::format("blk.{}.attn_k.weight", layer)))
        config_["attention_k_eq_v"] = !has_tensor(fmt::format("blk.{}.attn_v.weight", layer));
    }
    config_["rope_parameters"] = {
        {"sliding_attention", {{"rope_theta", own("rope.freq_base_swa").positive(1e4)}}},
        {"full_attention",
         {{"rope_type", "proportional"},
          {"rope_theta", own("rope.freq_base").positive()},
          {"partial_rotary_factor", read_rotary_share()}}}};
  }

  void add_generation() {
    constexpr int kControlToken = 3;
    copy("general.sampling.", kSampling, config_);
    config_["do_sample"] = config_.contains("temperature");
    json& ends = config_["eos_token_id"] = json::array();
    const json& metadata = files_.metadata;
    for (const char* kind : {"eos", "eot", "eom"}) {
      const auto id = metadata.find(fmt::format("tokenizer.ggml.{}_token_id", kind));
      if (id != metadata.end()) ends.push_back(*id);
    }
    const auto tokens = metadata.find("tokenizer.ggml.tokens");
    const auto types = metadata.find("tokenizer.ggml.token_type");
    if (tokens == metadata.end() || types == metadata.end() || !tokens->is_array() ||
        !types->is_array())
      return;
    for (std::size_t id = 0; id < std::min(tokens->size(), types->size()); ++id) {
      const auto spells = [&](const char* end) { return (*tokens)[id] == end; };
      const bool is_added = (*types)[id] == kControlToken || (*types)[id] == kControlToken + 1;
      if (is_added && std::ranges::any_of(kEndTokens, spells)) ends.push_back(id);
    }
  }

  const Files& files_;
  const Json checked_;  ///< the metadata, in the form whose refusals name the file and the key
  const std::string prefix_;
  const Family& family_;
  const DecoderTraits traits_ = family_.decoder.value_or(DecoderTraits{});
  int layers_ = 0;
  json config_;
};

}  // namespace

std::string write_config(const Files& files) { return dump(ConfigWriter(files).write()); }

std::string read_tokenizer(const std::filesystem::path& path) {
  return dump(keys_where(Files(path).metadata, true));
}

}  // namespace switchglu::gguf
