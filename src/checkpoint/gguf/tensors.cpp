// From a GGUF file's tensors to those of a checkpoint in MLX's layout.

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/names.h"
#include "core/floats.h"
#include "core/refuse.h"
#include "families/model_spec.h"
#include "switchglu/plan.h"

namespace switchglu::gguf {
namespace {

using Renamings = std::map<std::string, std::string, std::less<>>;

void add_hyper_connection(Renamings& names, const std::string& from, const std::string& to) {
  names.insert({{from + "_norm", to + ".hc_norm"},
                {from + "_down", to + ".input_mix_weight_down"},
                {from + "_up", to + ".input_mix_weight_up"},
                {from + "_inject", to + ".block_inject_weight"}});
}

/// Returns the names outside the layers.
Renamings model_names() {
  Renamings names{
      {"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}};
  add_hyper_connection(names, "output_hc", "model.hyper_connection_mixer");
  return names;
}

/// Returns the names of what an MTP head has beside its layer. They are Qwen's for every family.
Renamings mtp_names() {
  Renamings names{{"enorm", "mtp.pre_fc_norm_embedding"},
                  {"hnorm", "mtp.pre_fc_norm_hidden"},
                  {"eh_proj", "mtp.fc"},
                  {"shared_head_norm", "mtp.norm"}};
  add_hyper_connection(names, "hc_head", "mtp.hyper_connection_mixer");
  return names;
}

/// Returns the names inside a layer, of modules or else of whole tensors.
Renamings layer_names(const Family& family) {
  const TensorMap& tensors = family.tensors;
  Renamings names{{"attn_norm", "input_layernorm"},
                  {"attn_q", "self_attn.q_proj"},
                  {"attn_k", "self_attn.k_proj"},
                  {"attn_v", "self_attn.v_proj"},
                  {"attn_output", "self_attn.o_proj"},
                  {"attn_q_norm", "self_attn.q_norm"},
                  {"attn_k_norm", "self_attn.k_norm"},
                  {"attn_sinks.weight", "self_attn.sinks"},
                  {"attn_qkv", "linear_attn.in_proj_qkv"},
                  {"attn_gate", "linear_attn.in_proj_z"},
                  {"ssm_beta", "linear_attn.in_proj_b"},
                  {"ssm_alpha", "linear_attn.in_proj_a"},
                  {"ssm_conv1d", "linear_attn.conv1d"},
                  {"ssm_a", "linear_attn.A_log"},
                  {"ssm_dt.bias", "linear_attn.dt_bias"},
                  {"ssm_norm", "linear_attn.norm"},
                  {"ssm_out", "linear_attn.out_proj"},
                  {"indexer.q_proj", "self_attn.indexer.q_proj"},
                  {"indexer.k_proj", "self_attn.indexer.k_proj"},
                  {"indexer.q_norm", "self_attn.indexer.q_layernorm"},
                  {"indexer.k_norm", "self_attn.indexer.k_layernorm"},
                  {"ple_key", "ple.key_proj"},
                  {"ple_value", "ple.value_proj"},
                  {"ple_norm_key", "ple.norm_key"},
                  {"ple_norm_query", "ple.norm_query"},
                  {"ple_norm_conv", "ple.norm_conv"},
                  {"ple_conv1d", "ple.conv1d"},
                  {"post_attention_norm", "post_attention_layernorm"},
                  {"ffn_norm", "post_attention_layernorm"},
                  {"ffn_gate_inp", tensors.router},
                  {"exp_probs_b.bias", tensors.selection_bias},
                  {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"}};
  add_hyper_connection(names, "hc_attn", "attn_hyper_connection");
  add_hyper_connection(names, "hc_ffn", "mlp_hyper_connection");
  const bool is_plural = std::ranges::count(tensors.modules, "mlp.shared_experts.up_proj") > 0;
  for (const std::string part : {"gate", "up", "down"}) {
    names["ffn_" + part] = fmt::format("mlp.{}_proj", part);
    names["ffn_" + part + "_exps"] = fmt::format("{}.{}_proj", tensors.experts, part);
    names["ffn_" + part + "_shexp"] =
        fmt::format("mlp.shared_expert{}.{}_proj", is_plural ? "s" : "", part);
  }
  // A fused tensor has gate's half first, whatever the family's own order.
  if (family.experts.gate_up_order != ExpertTraits::GateUpOrder::kInterleaved)
    names["ffn_gate_up_exps"] = tensors.experts + ".gate_up_proj";
  if (family.decoder && family.decoder->residual == DecoderTraits::Residual::kSandwich) {
    names["ffn_norm"] = "pre_feedforward_layernorm";
    names.insert({{"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                  {"post_ffw_norm", "post_feedforward_layernorm"},
                  {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                  {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                  {"layer_output_scale.weight", "layer_scalar"},
                  {"ffn_gate_inp.scale", "router.scale"},
                  {"ffn_down_exps.scale", "router.per_expert_scale"}});
  }
  return names;
}

/// Cuts a name at its first dot.
std::pair<std::string_view, std::string_view> cut(std::string_view name) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  return {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))};
}

/// A name that is not known stays, so that the loader refuses it.
std::string renamed(const Renamings& names, std::string_view name, std::string_view otherwise) {
  if (const auto whole = names.find(name); whole != names.end()) return whole->second;
  const std::size_t dot = name.rfind('.');
  const auto found = names.find(name.substr(0, dot));
  return found == names.end() ? join_name(otherwise, name)
                              : join_name(found->second, name.substr(dot + 1));
}

Tensor rows_of(Tensor tensor, std::int64_t first, std::int64_t count) {
  if (!tensor.view) return tensor;
  TensorView& view = *tensor.view;
  view.data = static_cast<const std::byte*>(view.data) + view.bytes() / tensor.outermost * first;
  view.shape = tensor.rank == 1 ? Shape{count} : Shape{count, view.shape[1]};
  return tensor;
}

class Translator {
 public:
  Translator(const Files& files, const ModelConfig& config, Tensors& result)
      : files_(files), spec_(config), result_(result) {}

  void add(std::string_view name, const Tensor& tensor) {
    const auto [first, rest] = cut(name);
    const auto [number, own] = cut(rest);
    if (const auto layer = parse_number<unsigned>(number); first == "blk" && layer) {
      if (*layer < spec_.layers.size())
        add_to_layer(fmt::format("model.layers.{}", *layer), spec_.layers[*layer], own, tensor);
      // The layers after the last predict further tokens, and only the first of them is used.
      if (*layer == spec_.layers.size()) add_to_mtp_head(own, tensor);
    } else if (first == kNgramTable) {
      add_ngram_table(rest, tensor);
    } else if (first != "rope_freqs" ||
               !spec_.family.decoder.value_or(DecoderTraits{}).has_global_heads) {
      store(renamed(model_names(), name, "model"), tensor);
    }
  }

 private:
  /// Modules and their rows.
  using Merged = std::vector<std::pair<std::string, int>>;

  /// Returns the matrices that the converter has put one above the other, if `module` has several.
  [[nodiscard]] Merged merged_in(std::string_view module, const LayerSpec& layer) const {
    if (module == "hc_attn_down_inject" || module == "hc_ffn_down_inject") {
      const std::string stem(module.substr(0, module.find("_down")));
      return {{stem + "_down", spec_.low_rank}, {stem + "_inject", spec_.streams}};
    }
    if (const auto* spec = std::get_if<AttentionSpec>(&layer.mixer);
        spec != nullptr && module == "attn_qkv") {
      return {{"attn_q", spec->q_proj_size()},
              {"attn_k", spec->kv_size()},
              {"attn_v", spec->kv_size()}};
    }
    if (const auto* spec = std::get_if<DeltaNetSpec>(&layer.mixer)) {
      const DeltaHeads& heads = spec->heads;
      if (module == "attn_qkv_gate")
        return {{"attn_qkv", heads.channels()}, {"attn_gate", heads.value_size()}};
      if (module == "ssm_beta_alpha")
        return {{"ssm_beta", heads.value_heads}, {"ssm_alpha", heads.value_heads}};
    }
    return {};
  }

  /// The hash's constants are in the metadata, since the converter makes floats of all tensors.
  void add_ngram_table(std::string_view suffix, const Tensor& table) {
    const auto layer = std::ranges::find_if(
        spec_.layers, [](const LayerSpec& each) { return each.ngrams.has_value(); });
    if (layer == spec_.layers.end())
      refuse("{} has {}, but no ple.layers", files_.name, kNgramTable);
    const std::string module =
        fmt::format("model.layers.{}.ple.ple_embedding", layer - spec_.layers.begin());
    store(fmt::format("{}.ngram_embedding.{}", module, suffix), table);
    if (suffix != "weight") return;
    for (const auto& [own, name] : {std::pair{"layer_multipliers", "layer_multipliers"},
                                    {"head_offsets", "ngram_heads_offsets"},
                                    {"head_vocab_sizes", "ngram_heads_vocab_sizes"}}) {
      const std::string key =
          fmt::format("{}.ple.{}", files_.metadata.value("general.architecture", ""), own);
      const nlohmann::json list = files_.metadata.value(key, nlohmann::json());
      if (!list.is_array() || !std::ranges::all_of(list, &nlohmann::json::is_number_integer))
        refuse("{}: {} is not a list of integers", files_.name, key);
      const std::vector<std::int64_t> values = list;
      const auto bytes = std::as_bytes(std::span(values));
      const std::byte* copy = result_.copies.emplace_back(bytes.begin(), bytes.end()).data();
      store(join_name(module, name),
            {.type = "I64", .view = TensorView{copy, DType::kInt64, {std::ssize(values)}}});
    }
  }

  void add_to_mtp_head(std::string_view name, const Tensor& tensor) {
    if (!mtp_head_) return;
    const auto [module, own] = cut(name);
    if (module == "nextn") {
      store(renamed(mtp_names(), own, "mtp"), tensor);
    } else {
      add_to_layer("mtp.layers.0", mtp_head_->layers.front(), name, tensor);
    }
  }

  void add_to_layer(std::string_view prefix, const LayerSpec& layer, std::string_view name,
                    Tensor tensor) {
    const auto [module, suffix] = cut(name);
    const auto put = [&](std::string_view own, const Tensor& each) {
      store(join_name(prefix, renamed(names_, own, "")), each);
    };
    const auto* delta_net = std::get_if<DeltaNetSpec>(&layer.mixer);
    const auto has_rows = [&](std::int64_t rows) {
      return tensor.rank <= 2 && tensor.outermost == rows;
    };
    const Merged parts = merged_in(module, layer);
    std::int64_t rows = 0;
    for (const auto& [part, count] : parts) rows += count;

    if (!parts.empty() && has_rows(rows)) {
      for (std::int64_t first = 0; const auto& [part, count] : parts)
        put(join_name(part, suffix), rows_of(tensor, std::exchange(first, first + count), count));
    } else if (module == "ssm_ba" && delta_net != nullptr &&
               has_rows(std::int64_t{2} * delta_net->heads.value_heads)) {
      put(join_name("ssm_beta", suffix), every_other_run(tensor, delta_net->heads.group(), 0));
      put(join_name("ssm_alpha", suffix), every_other_run(tensor, delta_net->heads.group(), 1));
    } else if (const auto [expert, last] = cut(suffix);
               module.starts_with("ffn_") && parse_number<unsigned>(expert)) {
      // The first files of Mixtral have a tensor for each expert.
      put(fmt::format("{}.experts.{}.{}_proj.{}", cut(spec_.family.tensors.experts).first, expert,
                      module.substr(std::string_view("ffn_").size()), last),
          tensor);
    } else {
      if (tensor.view) undo_conversion(module, *tensor.view);
      put(name, tensor);
    }
  }

  void undo_conversion(std::string_view module, TensorView& view) {
    const Shape shape = view.shape;
    if (module == "ffn_gate_inp_shexp" && shape.rank() == 1) view.shape = {1, shape[0]};
    if (module.ends_with("_conv1d") && shape.rank() == 2) view.shape = {shape[0], 1, shape[1]};
    if (module != "ssm_a" || !is_float(view.dtype) || shape.elements() > kMaxWidth) return;
    // The file has -exp(A_log).
    std::byte* logs = result_.copies.emplace_back(shape.elements() * sizeof(float)).data();
    for (std::int64_t i = 0; i < shape.elements(); ++i) {
      const float rate = -read_float(view.data, view.dtype, i);
      write_float(logs, DType::kFloat32, i, std::log(rate == 0 ? FLT_MIN : rate));
    }
    view = {logs, DType::kFloat32, shape};
  }

  /// Copies the even or the odd runs of `length` rows.
  Tensor every_other_run(const Tensor& tensor, int length, int parity) {
    Tensor half = rows_of(tensor, 0, tensor.outermost / 2);
    if (!tensor.view || !half.view) return half;
    std::vector<std::byte>& copy = result_.copies.emplace_back(half.view->bytes());
    const std::size_t run = tensor.view->bytes() / tensor.outermost * length;
    for (std::size_t at = 0; at < copy.size(); at += run)
      std::memcpy(&copy[at],
                  static_cast<const std::byte*>(tensor.view->data) + 2 * at + parity * run, run);
    half.view->data = copy.data();
    return half;
  }

  void store(std::string name, const Tensor& tensor) {
    constexpr std::string_view kWeight = "weight";
    if (tensor.view && tensor.view->dtype == DType::kUInt8 && name.ends_with(kWeight))
      name.replace(name.size() - kWeight.size(), kWeight.size(), tensor.type);
    if (result_.readable.contains(name) || result_.foreign.contains(name))
      refuse("{} has more than one tensor for {}", files_.name, name);
    if (tensor.view) {
      result_.readable.emplace(name, *tensor.view);
    } else {
      result_.foreign.emplace(name, ForeignTensor{tensor.type, tensor.rank});
    }
  }

  const Files& files_;
  const ModelSpec spec_;
  const std::optional<ModelSpec> mtp_head_ = spec_.mtp_head();
  const Renamings names_ = layer_names(spec_.family);
  Tensors& result_;
};

}  // namespace

Tensors::Tensors(const Files& files, const ModelConfig& config) {
  Translator translator(files, config, *this);
  for (const auto& [name, tensor] : files.tensors) translator.add(name, tensor);
}

}  // namespace switchglu::gguf
