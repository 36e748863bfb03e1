#include "nn/loader.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "ops/rearrange.h"

namespace switchglu::nn {

namespace {

// A vision model's tensors lie beside these, and are left alone.
constexpr std::array kBodies{"model.language_model", "language_model.model", "model"};
constexpr std::array kHeads{"language_model.lm_head", "lm_head"};
constexpr std::string_view kEmbedding = ".embed_tokens";
constexpr std::string_view kFinalNorm = ".norm.weight";

}  // namespace

Loader::Loader(const Checkpoint& checkpoint, const ModelOptions& options)
    : checkpoint_(checkpoint),
      body_(first_present(kBodies)),
      embedding_(body_ + std::string(kEmbedding)),
      head_(first_present(kHeads)),
      spec_(checkpoint.config(),
            [&](int layer) { return has(feed_forward_name(layer) + ".gate_proj"); }) {
  checkpoint.config().check_scheme();
  // Like transformers, it does not tie a head that has weights of its own.
  // safetensors' `save_model` keeps only the head of the two.
  if (checkpoint.config().ties_embeddings()) {
    if (!has(head_)) head_ = embedding_;
    if (!has(embedding_)) embedding_ = head_;
  }
  checkpoint.check_readable(body_);
  checkpoint.check_readable(head_);
  check_all_known();

  if (!options.quantization) return;
  quantizer_.emplace(QuantizationPolicy(*options.quantization, spec_.family.name), dtype(),
                     options.device);
  for (const auto& [name, rank] : entries_under(checkpoint.catalog(), body_)) {
    if (importers::marks_quantized(checkpoint.tensors(), name)) {
      refuse(
          "the checkpoint is already quantized, since it has {}: give no bits, group size or mode",
          name);
    }
  }
}

bool Loader::has(std::string_view prefix) const {
  return !entries_under(checkpoint_.catalog(), prefix).empty();
}

/// The last name is what a refusal gives if there is none.
std::string Loader::first_present(std::span<const char* const> names) const {
  return *std::find_if(names.begin(), names.end() - 1, [&](const char* name) { return has(name); });
}

std::string Loader::layer_name(int index) const {
  return fmt::format("{}.layers.{}", body_, index);
}

std::string Loader::feed_forward_name(int index) const {
  const std::string layer = layer_name(index);
  const std::string& router = checkpoint_.config().family().tensors.router;
  std::string name = join_name(layer, router.substr(0, router.find('.')));
  if (!has(name)) name = layer + ".block_sparse_moe";
  return has(name) ? name : layer + ".mlp";
}

/// The importers look inside each of these modules.
void Loader::check_all_known() const {
  // These are what the decoder reads, whatever else the family lists.
  Names parts =
      attention_modules() + Names{"input_layernorm.weight", "post_attention_layernorm.weight"};
  const auto& attention = std::get<AttentionSpec>(spec_.layers.front().mixer);
  if (attention.qk_norm != QkNorm::kNone) {
    for (const std::string& norm : qk_norm_modules()) parts.push_back(norm + ".weight");
  }
  if (attention.has_sinks) parts.emplace_back("self_attn.sinks");
  // transformers computes these buffers anew, and old releases saved them.
  for (const char* buffer : {"inv_freq", "original_inv_freq", "cos_cached", "sin_cached"}) {
    parts.push_back(join_name("self_attn.rotary_emb", buffer));
  }
  std::set<std::string, std::less<>> known{body_ + std::string(kEmbedding),
                                           body_ + std::string(kFinalNorm)};
  for (int index = 0; index < std::ssize(spec_.layers); ++index) {
    if (!has(layer_name(index))) {
      refuse("{} is missing, though config.json says that there are {} layers", layer_name(index),
             std::ssize(spec_.layers));
    }
    known.insert(feed_forward_name(index));
    for (const std::string& part : parts) known.insert(join_name(layer_name(index), part));
  }
  for (const auto& [name, rank] : entries_under(checkpoint_.catalog(), body_)) {
    if (is_leftover(name)) continue;
    std::size_t end = name.size();
    while (end > body_.size() && !known.contains(name.substr(0, end)))
      end = name.rfind('.', end - 1);
    if (end <= body_.size()) {
      refuse("{} has no place in a {} model of {} layers", name, spec_.family.name,
             std::ssize(spec_.layers));
    }
  }
}

TensorRole Loader::role_of(std::string_view tensor) const {
  const auto contains = [&](std::string_view part) {
    return tensor.find(part) != std::string_view::npos;
  };
  if (tensor.starts_with(embedding_)) {
    return head_ == embedding_ ? TensorRole::kTiedEmbedding : TensorRole::kEmbedding;
  }
  if (tensor.starts_with(head_)) return TensorRole::kHead;
  if (contains(".o_proj")) return TensorRole::kAttentionOutput;
  if (contains(".self_attn.")) return TensorRole::kAttention;
  if (contains("gate.") || contains(".router.") || contains(spec_.family.tensors.router + "."))
    return TensorRole::kRouter;
  const bool is_mlp = contains(".shared_expert") || contains(".mlp.gate_proj") ||
                      contains(".mlp.up_proj") || contains(".mlp.down_proj");
  return is_mlp ? TensorRole::kMlp : TensorRole::kExperts;
}

std::size_t Loader::estimate_bytes() const {
  std::size_t bytes = 0;
  for (const std::string& prefix : {body_, head_}) {
    for (const auto& [name, tensor] : entries_under(checkpoint_.tensors(), prefix)) {
      bytes += quantizer_ && tensor.shape.rank() > 1 ? quantizer_->bytes_of(role_of(name), tensor)
                                                     : tensor.bytes();
    }
  }
  return bytes;
}

DType Loader::dtype() const {
  const auto norm = checkpoint_.tensors().find(body_ + std::string(kFinalNorm));
  return norm != checkpoint_.tensors().end() && is_float(norm->second.dtype) ? norm->second.dtype
                                                                             : DType::kFloat32;
}

StoredProjection Loader::matrix(const std::string& name, int rows, int columns) const {
  return import_matrix(checkpoint_.tensors(), checkpoint_.config(), name, rows,
                       {columns, "config.json says"});
}

StoredProjection Loader::converted(TensorRole role, std::string_view name,
                                   StoredProjection projection) const {
  return quantizer_ ? (*quantizer_)(role, name, projection) : std::move(projection);
}

StoredProjection Loader::embedding() const {
  const std::string& name = embedding_;
  StoredProjection table = matrix(name, spec_.vocab_size, spec_.hidden_size);
  if (table.spec.has_bias) refuse("{}.bias has no place in an embedding", name);
  if (table.spec.is_permuted()) table = in_float32(table);
  return converted(role_of(name), name, std::move(table));
}

std::optional<StoredProjection> Loader::head() const {
  if (head_ == embedding_) return std::nullopt;
  return converted(TensorRole::kHead, head_, matrix(head_, spec_.vocab_size, spec_.hidden_size));
}

std::vector<float> Loader::final_norm() const {
  return import_floats(checkpoint_.tensors(), body_ + std::string(kFinalNorm), spec_.hidden_size);
}

std::vector<float> Loader::norms(int layer) const {
  std::vector<float> weights;
  for (const char* norm : {".input_layernorm.weight", ".post_attention_layernorm.weight"}) {
    std::ranges::copy(
        import_floats(checkpoint_.tensors(), layer_name(layer) + norm, spec_.hidden_size),
        std::back_inserter(weights));
  }
  return weights;
}

StoredAttention Loader::read(int layer, const AttentionSpec& spec) const {
  const Weights& tensors = checkpoint_.tensors();
  const std::string name = layer_name(layer) + ".self_attn";
  const auto projection = [&](std::string_view module, int rows, int columns, bool needs_bias) {
    const std::string bias = fmt::format("{}.{}.bias", name, module);
    if (needs_bias && !tensors.contains(bias))
      refuse("{} is missing, though config.json or the family gives attention biases", bias);
    return matrix(join_name(name, module), rows, columns);
  };
  // The result has a weight for each column of all the heads.
  const auto qk_norm = [&](std::string_view module, int heads) {
    std::vector<float> weights;
    if (spec.qk_norm == QkNorm::kNone) return weights;
    const int copies = spec.qk_norm == QkNorm::kEachHead ? heads : 1;
    const auto stored = import_floats(tensors, fmt::format("{}.{}.weight", name, module),
                                      std::int64_t{heads} / copies * spec.heads.head_dim);
    for (int i = 0; i < copies; ++i) weights.insert(weights.end(), stored.begin(), stored.end());
    return weights;
  };

  std::vector qkv{projection("q_proj", spec.query_size(), spec_.hidden_size, spec.needs_qkv_bias),
                  projection("k_proj", spec.kv_size(), spec_.hidden_size, spec.needs_qkv_bias),
                  projection("v_proj", spec.kv_size(), spec_.hidden_size, spec.needs_qkv_bias)};
  if (can_stack(qkv)) qkv = {stack(qkv)};
  for (StoredProjection& each : qkv)
    each = converted(TensorRole::kAttention, name, std::move(each));
  return {.qkv_proj = std::move(qkv),
          .o_proj = converted(
              TensorRole::kAttentionOutput, name + ".o_proj",
              projection("o_proj", spec_.hidden_size, spec.query_size(), spec.needs_output_bias)),
          .q_norm = qk_norm("q_norm", spec.heads.num_heads),
          .k_norm = qk_norm("k_norm", spec.heads.num_kv_heads),
          .sinks = spec.has_sinks ? import_floats(tensors, name + ".sinks", spec.heads.num_heads)
                                  : std::vector<float>()};
}

StoredGlu Loader::converted(TensorRole role, std::string_view name, StoredGlu glu) const {
  if (glu.hidden_size() != spec_.hidden_size)
    refuse("{} has {} inputs, but config.json says {}", name, glu.hidden_size(), spec_.hidden_size);
  for (StoredBank& bank : glu.banks) {
    for (StoredProjection* projection : {&bank.gate, &bank.up, &bank.down})
      *projection = converted(role, name, std::move(*projection));
  }
  return glu;
}

StoredGlu Loader::read(int layer, const MlpSpec& /*spec*/) const {
  const std::string name = feed_forward_name(layer);
  return converted(TensorRole::kMlp, name,
                   import_glu(checkpoint_.tensors(), find_expert(checkpoint_.catalog(), name),
                              checkpoint_.config(), {}));
}

StoredBlock Loader::read(int layer, const MoeSpec& spec) const {
  const std::string name = feed_forward_name(layer);
  StoredBlock block = import_block(checkpoint_, name, {}, {});
  if (spec.experts && *spec.experts != block.experts.experts()) {
    refuse("{} has {} experts, but config.json says {}", name, block.experts.experts(),
           *spec.experts);
  }
  if (block.shared.has_value() != spec.has_shared_expert) {
    refuse("{} has {} shared expert, unlike a {} model", name, block.shared ? "a" : "no",
           spec_.family.name);
  }
  block.experts = converted(TensorRole::kExperts, name, std::move(block.experts));
  if (block.shared) block.shared = converted(TensorRole::kMlp, name, std::move(*block.shared));
  return block;
}

}  // namespace switchglu::nn
