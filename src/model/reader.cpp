#include "model/reader.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/make_format.h"
#include "formats/rearrange.h"

namespace switchglu::model {
namespace {

// A vision model's tensors lie beside these, and are left alone.
constexpr std::array kBodies{"model.language_model", "language_model.model", "model"};
constexpr std::array kHeads{"language_model.lm_head", "lm_head"};
constexpr std::string_view kEmbedding = ".embed_tokens";
constexpr std::string_view kFinalNorm = ".norm.weight";

/// A router that has no choice gives its one expert a score of 1.
StoredBlock as_block(const StoredGlu& dense) {
  const MatrixSpec spec{make_format("none", 0, 0, DType::kBFloat16), 1, 1, dense.hidden()};
  HostMatrix zeros;
  std::fill_n(zeros.allocate(&StoredMatrix::codes, spec.row_bytes()), spec.row_bytes(),
              std::byte{});
  return {{.top_k = 1}, dense, StoredProjection::of(spec, {zeros}), {}, {}, {}};
}

}  // namespace

Reader::Reader(const Checkpoint& checkpoint, const Architecture& architecture,
               const ModelOptions& options)
    : checkpoint_(checkpoint), architecture_(architecture) {
  checkpoint.config().check_scheme();
  // The last is what a refusal names if there is none.
  const auto first_of = [&](const auto& names) {
    return *std::find_if(names.begin(), names.end() - 1,
                         [&](const char* name) { return has(name); });
  };
  body_ = first_of(kBodies);
  head_ = first_of(kHeads);
  // Like transformers, it does not tie a head that has weights of its own.
  // safetensors' `save_model` keeps only the head of the two.
  embedding_ = body_ + std::string(kEmbedding);
  if (checkpoint.config().ties_embeddings()) {
    if (!has(head_)) head_ = embedding_;
    if (!has(embedding_)) embedding_ = head_;
  }
  checkpoint.check_readable(body_);
  checkpoint.check_readable(head_);
  check_all_known();

  if (!options.quantization) return;
  quantizer_.emplace(QuantizationPolicy(*options.quantization, architecture.family), dtype(),
                     options.device);
  for (const auto& [name, rank] : entries_under(checkpoint.catalog(), body_)) {
    if (importers::marks_quantized(checkpoint.tensors(), name)) {
      refuse(
          "the checkpoint is already quantized, since it has {}: give no bits, group size or mode",
          name);
    }
  }
}

bool Reader::has(std::string_view prefix) const {
  return !entries_under(checkpoint_.catalog(), prefix).empty();
}

std::string Reader::layer_name(int index) const {
  return fmt::format("{}.layers.{}", body_, index);
}

std::string Reader::block_name(int index) const {
  std::string name = layer_name(index) + ".block_sparse_moe";
  return has(name) ? name : layer_name(index) + ".mlp";
}

/// The importers look inside each of these modules.
void Reader::check_all_known() const {
  std::vector<std::string> parts{"input_layernorm.weight", "post_attention_layernorm.weight",
                                 "self_attn.q_proj",       "self_attn.k_proj",
                                 "self_attn.v_proj",       "self_attn.o_proj"};
  // transformers computes these buffers anew, and old releases saved them.
  for (const char* buffer : {"inv_freq", "original_inv_freq", "cos_cached", "sin_cached"}) {
    parts.push_back(join_name("self_attn.rotary_emb", buffer));
  }
  if (architecture_.has_sinks) parts.emplace_back("self_attn.sinks");
  if (architecture_.head_norm != HeadNorm::kNone) {
    parts.insert(parts.end(), {"self_attn.q_norm.weight", "self_attn.k_norm.weight"});
  }
  std::set<std::string, std::less<>> known{body_ + std::string(kEmbedding),
                                           body_ + std::string(kFinalNorm)};
  for (int index = 0; index < architecture_.layers(); ++index) {
    if (!has(layer_name(index))) {
      refuse("{} is missing, though config.json says that there are {} layers", layer_name(index),
             architecture_.layers());
    }
    known.insert(block_name(index));
    for (const std::string& part : parts) known.insert(join_name(layer_name(index), part));
  }
  for (const auto& [name, rank] : entries_under(checkpoint_.catalog(), body_)) {
    if (is_leftover(name)) continue;
    std::size_t end = name.size();
    while (end > body_.size() && !known.contains(name.substr(0, end)))
      end = name.rfind('.', end - 1);
    if (end <= body_.size()) {
      refuse("{} has no place in a {} model of {} layers", name, architecture_.family,
             architecture_.layers());
    }
  }
}

TensorRole Reader::role_of(std::string_view tensor) const {
  const auto contains = [&](std::string_view part) {
    return tensor.find(part) != std::string_view::npos;
  };
  if (tensor.starts_with(embedding_)) {
    return head_ == embedding_ ? TensorRole::kTiedEmbedding : TensorRole::kEmbedding;
  }
  if (tensor.starts_with(head_)) return TensorRole::kHead;
  if (contains(".o_proj")) return TensorRole::kAttentionOutput;
  if (contains(".self_attn.")) return TensorRole::kAttention;
  if (contains("gate.") || contains(".router.")) return TensorRole::kRouter;
  const bool is_mlp = contains(".shared_expert") || contains(".mlp.gate_proj") ||
                      contains(".mlp.up_proj") || contains(".mlp.down_proj");
  return is_mlp ? TensorRole::kMlp : TensorRole::kExperts;
}

std::size_t Reader::estimate_bytes() const {
  std::size_t bytes = 0;
  for (const std::string& prefix : {body_, head_}) {
    for (const auto& [name, tensor] : entries_under(checkpoint_.tensors(), prefix)) {
      bytes += quantizer_ && tensor.shape.rank() > 1 ? quantizer_->bytes_of(role_of(name), tensor)
                                                     : tensor.bytes();
    }
  }
  return bytes;
}

DType Reader::dtype() const {
  const auto norm = checkpoint_.tensors().find(body_ + std::string(kFinalNorm));
  return norm != checkpoint_.tensors().end() && is_float(norm->second.dtype) ? norm->second.dtype
                                                                             : DType::kFloat32;
}

StoredProjection Reader::matrix(const std::string& name, int rows, int columns) const {
  return import_matrix(checkpoint_.tensors(), checkpoint_.config(), name, rows,
                       {columns, "config.json says"});
}

StoredProjection Reader::converted(TensorRole role, std::string_view name,
                                   StoredProjection projection) const {
  return quantizer_ ? (*quantizer_)(role, name, projection) : std::move(projection);
}

StoredProjection Reader::embedding() const {
  const std::string& name = embedding_;
  StoredProjection table = matrix(name, architecture_.vocabulary, architecture_.hidden);
  if (table.spec.has_bias) refuse("{}.bias has no place in an embedding", name);
  if (table.spec.is_permuted()) table = in_float32(table);
  return converted(role_of(name), name, std::move(table));
}

std::optional<StoredProjection> Reader::head() const {
  if (head_ == embedding_) return std::nullopt;
  return converted(TensorRole::kHead, head_,
                   matrix(head_, architecture_.vocabulary, architecture_.hidden));
}

std::vector<float> Reader::final_norm() const {
  return import_floats(checkpoint_.tensors(), body_ + std::string(kFinalNorm),
                       architecture_.hidden);
}

/// A weight for each column of all the heads.
std::vector<float> Reader::head_norm(const std::string& name, int heads) const {
  if (architecture_.head_norm == HeadNorm::kNone) return {};
  const int copies = architecture_.head_norm == HeadNorm::kEachHead ? heads : 1;
  const std::vector<float> stored = import_floats(
      checkpoint_.tensors(), name, std::int64_t{heads} / copies * architecture_.heads.size);
  std::vector<float> weights;
  for (int i = 0; i < copies; ++i) weights.insert(weights.end(), stored.begin(), stored.end());
  return weights;
}

StoredBlock Reader::block(const std::string& name) const {
  const bool is_dense = has(name + ".gate_proj");
  StoredBlock block =
      is_dense
          ? as_block(import_glu(checkpoint_.tensors(), find_expert(checkpoint_.catalog(), name),
                                checkpoint_.config(), {}))
          : import_block(checkpoint_, name, {}, {});
  if (block.experts.hidden() != architecture_.hidden) {
    refuse("{} has {} inputs, but config.json says {}", name, block.experts.hidden(),
           architecture_.hidden);
  }
  const std::int64_t experts = block.experts.experts();
  if (const auto stated = checkpoint_.config().experts();
      !is_dense && stated && *stated != experts) {
    refuse("{} has {} experts, but config.json says {}", name, experts, *stated);
  }
  if (!is_dense && block.shared.has_value() != architecture_.has_shared_expert) {
    refuse("{} has {} shared expert, unlike a {} model", name, block.shared ? "a" : "no",
           architecture_.family);
  }
  const auto convert = [&](TensorRole role, StoredGlu& glu) {
    for (StoredBank& bank : glu.banks) {
      for (StoredProjection* projection : {&bank.gate, &bank.up, &bank.down}) {
        *projection = converted(role, name, std::move(*projection));
      }
    }
  };
  convert(is_dense ? TensorRole::kMlp : TensorRole::kExperts, block.experts);
  if (block.shared) convert(TensorRole::kMlp, *block.shared);
  return block;
}

StoredLayer Reader::layer(int index) const {
  const Architecture& model = architecture_;
  const Weights& tensors = checkpoint_.tensors();
  const std::string name = layer_name(index);
  const std::string attention = name + ".self_attn.";
  for (const std::string_view module : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
    const std::string bias = fmt::format("{}{}.bias", attention, module);
    if ((module == "o_proj" ? model.needs_output_bias : model.needs_qkv_bias) &&
        !tensors.contains(bias)) {
      refuse("{} is missing, though config.json or the family gives attention biases", bias);
    }
  }
  std::vector projections{matrix(attention + "q_proj", model.query_columns(), model.hidden),
                          matrix(attention + "k_proj", model.key_columns(), model.hidden),
                          matrix(attention + "v_proj", model.key_columns(), model.hidden)};
  if (can_stack(projections)) projections = {stack(projections)};
  for (StoredProjection& projection : projections) {
    projection = converted(TensorRole::kAttention, name + ".self_attn", std::move(projection));
  }
  const std::string output = attention + "o_proj";
  projections.push_back(converted(TensorRole::kAttentionOutput, output,
                                  matrix(output, model.hidden, model.query_columns())));
  return {
      .projections = std::move(projections),
      .attention_norm = import_floats(tensors, name + ".input_layernorm.weight", model.hidden),
      .block_norm = import_floats(tensors, name + ".post_attention_layernorm.weight", model.hidden),
      .query_norm = head_norm(attention + "q_norm.weight", model.heads.queries),
      .key_norm = head_norm(attention + "k_norm.weight", model.heads.keys),
      .sinks = model.has_sinks ? import_floats(tensors, attention + "sinks", model.heads.queries)
                               : std::vector<float>(),
      .block = block(block_name(index))};
}

}  // namespace switchglu::model
