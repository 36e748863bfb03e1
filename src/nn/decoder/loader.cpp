#include "nn/decoder/loader.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <stdexcept>
#include <utility>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "checkpoint/shifted_norms.h"
#include "core/refuse.h"
#include "ops/rearrange.h"
#include "ops/top_k.h"

namespace switchglu::nn {

namespace {

// A vision model's tensors lie beside these, and are left alone.
constexpr std::array kBodies{"model.language_model", "language_model.model", "model"};
constexpr std::array kHeads{"language_model.lm_head", "lm_head"};
constexpr std::string_view kEmbedding = ".embed_tokens";
constexpr std::string_view kNgramTable = "ple.ple_embedding";

void check_expert_count(std::string_view name, const StoredGlu& layer, std::optional<int> stated) {
  if (stated && *stated != layer.experts())
    refuse("{} has {} experts, but config.json says {}", name, layer.experts(), *stated);
}

}  // namespace

Loader::Loader(const Checkpoint& checkpoint, const ModelOptions& options)
    : checkpoint_(checkpoint),
      body_(first_present(kBodies)),
      embedding_(body_ + std::string(kEmbedding)),
      lm_head_(first_present(kHeads)),
      spec_(checkpoint.config(), [&](int layer) {
        const std::string name = feed_forward_name(layer);
        return has(name + ".gate_proj") || has(name + ".down_proj");
      }) {
  checkpoint.config().check_scheme();
  // Like transformers, it does not tie a head that has weights of its own.
  // safetensors' `save_model` keeps only the head of the two.
  if (checkpoint.config().ties_embeddings()) {
    if (!has(lm_head_)) lm_head_ = embedding_;
    if (!has(embedding_)) embedding_ = lm_head_;
  }
  checkpoint.check_readable(body_);
  checkpoint.check_readable(lm_head_);
  check_all_known();
  has_shifted_norms_ = has_shifted_norms(checkpoint);

  if (!options.quantization) return;
  quantizer_.emplace(QuantizationPolicy(*options.quantization, spec_.family.name), dtype(),
                     options.device);
  for (const auto& [name, rank] : entries_under(checkpoint.catalog(), body_)) {
    if (name.find(kNgramTable) == std::string_view::npos &&
        importers::marks_quantized(checkpoint.tensors(), name)) {
      refuse(
          "the checkpoint is already quantized, since it has {}: give no bits, group size or mode",
          name);
    }
  }
}

Loader::Loader(const Loader& model, ModelSpec spec, MtpPlace place)
    : checkpoint_(model.checkpoint_),
      body_(model.body_),
      embedding_(model.embedding_),
      lm_head_(model.lm_head_),
      mtp_(std::move(place)),
      spec_(std::move(spec)),
      has_shifted_norms_(model.has_shifted_norms_),
      quantizer_(model.quantizer_) {}

std::optional<Loader> Loader::mtp_head() const {
  const std::optional<ModelSpec> head = spec_.mtp_head();
  if (!head) return std::nullopt;
  if (has("mtp.pre_fc_norm_hidden")) {
    const MtpNames names = has("mtp.fc_hidden") ? MtpNames::kQwen4 : MtpNames::kQwen3;
    return Loader(*this, *head, {names, "mtp", "mtp.layers.0", "mtp"});
  }
  const std::string layer = layer_name(static_cast<int>(spec_.layers.size()));
  if (!has(layer + ".hnorm")) return std::nullopt;
  return Loader(*this, *head, {MtpNames::kDeepSeek, layer, layer, layer + ".shared_head"});
}

bool Loader::has(std::string_view prefix) const {
  return !entries_under(checkpoint_.catalog(), prefix).empty();
}

/// The last name is what a refusal gives if there is none.
std::string Loader::first_present(std::span<const char* const> names) const {
  return *std::find_if(names.begin(), names.end() - 1, [&](const char* name) { return has(name); });
}

std::string Loader::layer_name(int index) const {
  return mtp_ ? mtp_->layer : fmt::format("{}.layers.{}", body_, index);
}

std::string Loader::owner_name(int index) const {
  if (index < std::ssize(spec_.layers)) return layer_name(index);
  return mtp_ ? mtp_->output : body_;
}

std::string Loader::feed_forward_name(int index) const {
  const std::string layer = layer_name(index);
  const std::string& router = checkpoint_.config().family().tensors.router;
  std::string name = join_name(layer, router.substr(0, router.find('.')));
  if (!has(name) || router.starts_with("router.")) name = layer + ".block_sparse_moe";
  return has(name) ? name : layer + ".mlp";
}

/// The importers look inside each of these modules.
Names Loader::known_modules(int index) const {
  Names names;
  for (const TensorSpec& tensor : spec_.tensors(index)) names.push_back(tensor.name);
  if (index < std::ssize(spec_.layers)) {
    const LayerSpec& layer = spec_.layers[index];
    if (layer.ngrams) names.emplace_back(kNgramTable);
    if (std::holds_alternative<ParallelSpec>(layer.feed_forward)) names.emplace_back("experts");
    // transformers computes these buffers anew, and old releases saved them.
    names = names + under("self_attn.rotary_emb",
                          {"inv_freq", "original_inv_freq", "cos_cached", "sin_cached"});
  }
  return under(owner_name(index), names);
}

void Loader::check_all_known() const {
  const auto count = static_cast<int>(spec_.layers.size());
  Names known{body_ + std::string(kEmbedding)};
  for (int index = 0; index <= count; ++index) {
    if (index < count && !has(layer_name(index))) {
      refuse("{} is missing, though config.json says that there are {} layers", layer_name(index),
             count);
    }
    if (index < count) known.push_back(feed_forward_name(index));
    std::ranges::copy(known_modules(index), std::back_inserter(known));
  }
  if (spec_.family.tensors.has_draft_layers) {
    const Json stated = checkpoint_.config().find({"num_nextn_predict_layers", "num_mtp_layers"});
    const int drafts = stated ? stated.integer() : 1;
    for (int index = count; index - count < drafts && has(layer_name(index)); ++index)
      known.push_back(layer_name(index));
  }
  check_known(body_, known, fmt::format("a {} model of {} layers", spec_.family.name, count));
}

void Loader::check_known(const std::string& root, const Names& known,
                         std::string_view owner) const {
  const std::set<std::string_view> modules(known.begin(), known.end());
  for (const auto& [name, rank] : entries_under(checkpoint_.catalog(), root)) {
    if (is_leftover(name)) continue;
    std::size_t end = name.size();
    while (end > root.size() && !modules.contains(name.substr(0, end)))
      end = name.rfind('.', end - 1);
    if (end <= root.size()) refuse("{} has no place in {}", name, owner);
  }
}

TensorRole Loader::role_of(std::string_view tensor) const {
  const auto contains = [&](std::string_view part) {
    return tensor.find(part) != std::string_view::npos;
  };
  if (tensor.starts_with(embedding_)) {
    return lm_head_ == embedding_ ? TensorRole::kTiedEmbedding : TensorRole::kEmbedding;
  }
  if (tensor.starts_with(lm_head_)) return TensorRole::kHead;
  if (contains("hyper_connection")) return TensorRole::kResidualGate;
  if (contains(".self_attn.") || contains(".linear_attn.") || contains(".ple."))
    return TensorRole::kAttention;
  if (contains("gate.") || contains(".router.") || contains(spec_.family.tensors.router + "."))
    return TensorRole::kRouter;
  const bool is_mlp = contains(".shared_expert") || contains(".mlp.gate_proj") ||
                      contains(".mlp.up_proj") || contains(".mlp.down_proj");
  return is_mlp ? TensorRole::kMlp : TensorRole::kExperts;
}

Loader::Sizes Loader::estimate_bytes() const {
  Sizes sizes;
  const std::string next_layer = layer_name(static_cast<int>(spec_.layers.size())) + ".";
  // An MTP head shares the model's embedding and LM head, though a checkpoint may repeat them.
  const auto is_left_out = [&](const std::string& name) {
    const auto contains = [&](std::string_view part) {
      return name.find(part) != std::string::npos;
    };
    if (mtp_) return contains(kEmbedding) || contains(".shared_head.head.");
    return contains(kNgramTable) || name.starts_with(next_layer);
  };
  for (const std::string& prefix : mtp_ ? Names{mtp_->input} : Names{body_, lm_head_}) {
    for (const auto& [name, tensor] : entries_under(checkpoint_.tensors(), prefix)) {
      if (is_left_out(name)) continue;
      const std::size_t bytes = quantizer_ && tensor.shape.rank() > 1
                                    ? quantizer_->bytes_of(role_of(name), tensor)
                                    : tensor.bytes();
      sizes.all += bytes;
      if (role_of(name) == TensorRole::kExperts && name.find("norm") == std::string::npos)
        sizes.routed_experts += bytes;
    }
  }
  return sizes;
}

DType Loader::dtype() const {
  if (checkpoint_.config().is_gguf()) return DType::kBFloat16;  // Its norms are always float32.
  const std::string last = spec_.tensors(static_cast<int>(spec_.layers.size())).front().name;
  const auto norm = checkpoint_.tensors().find(join_name(body_, last));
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
  if (lm_head_ == embedding_) return std::nullopt;
  return converted(TensorRole::kHead, lm_head_,
                   matrix(lm_head_, spec_.vocab_size, spec_.hidden_size));
}

LayerTensors Loader::layer(int index) const {
  return {*this, owner_name(index), spec_.tensors(index)};
}

const Loader::MtpPlace& Loader::mtp_place() const {
  if (!mtp_) throw std::logic_error("this loader is not an MTP head's");
  return *mtp_;
}

LayerTensors Loader::mtp_input() const {
  const MtpPlace& place = mtp_place();
  const std::vector<TensorSpec> specs = spec_.mtp_input_tensors(place.names);
  // A checkpoint may repeat the embedding and the LM head, and have further MTP layers.
  Names own{"embed_tokens", "shared_head.head", "shared_head_head"};
  for (int layer = 1; has(fmt::format("{}.layers.{}", place.input, layer)); ++layer)
    own.push_back(fmt::format("layers.{}", layer));
  std::ranges::transform(specs, std::back_inserter(own), &TensorSpec::name);
  if (!has(feed_forward_name(0))) refuse("{} is missing", feed_forward_name(0));
  checkpoint_.check_readable(place.input);
  check_known(
      place.input,
      under(place.input, own) + known_modules(0) + known_modules(1) + Names{feed_forward_name(0)},
      "an MTP head");
  return {*this, place.input, specs};
}

float Loader::norm_offset(std::string_view name) const {
  const Family& family = spec_.family;
  if (!family.decoder.value_or(DecoderTraits{}).norms_add_one) return 0;
  if (checkpoint_.config().is_gguf()) return 0;  // llama.cpp's converter has added it.
  if (!has_shifted_norms_ || !family.mlx) return 1;
  const auto is_shifted = [&](const std::string& end) { return name.ends_with(end); };
  return std::ranges::any_of(family.mlx->shifted, is_shifted) ? 0 : 1;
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

StoredFeedForward Loader::feed_forward(int index) const {
  return std::visit([&](const auto& spec) { return read(index, spec); },
                    spec_.layers[index].feed_forward);
}

StoredFeedForward Loader::read(int layer, const MlpSpec& /*spec*/) const {
  const std::string name = feed_forward_name(layer);
  return {converted(TensorRole::kMlp, name,
                    import_glu(checkpoint_.tensors(), find_expert(checkpoint_.catalog(), name),
                               checkpoint_.config(), {}))};
}

StoredFeedForward Loader::read(int layer, const MoeSpec& spec) const {
  const std::string name = feed_forward_name(layer);
  StoredBlock block = import_block(checkpoint_, name, {}, {});
  check_expert_count(name, block.experts, spec.experts);
  if (block.shared.has_value() != spec.has_shared_expert) {
    refuse("{} has {} shared expert, unlike a {} model", name, block.shared ? "a" : "no",
           spec_.family.name);
  }
  block.experts = converted(TensorRole::kExperts, name, std::move(block.experts));
  if (block.shared) block.shared = converted(TensorRole::kMlp, name, std::move(*block.shared));
  return {.moe = block};
}

StoredFeedForward Loader::read(int layer, const ParallelSpec& spec) const {
  const std::string own = join_name(layer_name(layer), spec_.family.tensors.experts);
  const std::string name = has(own) ? own : join_name(layer_name(layer), "experts");
  const StoredGlu experts = import_glu(checkpoint_, name, {});
  check_expert_count(name, experts, spec.experts);
  const LayerTensors router = this->layer(layer).under("router");
  const RoutingRule rule{.top_k = spec.top_k};
  check_rule(rule, spec.experts, false);
  return {read(layer, MlpSpec{}).mlp,
          StoredBlock{.rule = rule,
                      .experts = converted(TensorRole::kExperts, name, experts),
                      .router = router.matrix("proj"),
                      .selection_bias = {},
                      .shared = {},
                      .shared_gate = {},
                      .expert_scales = router.array("per_expert_scale")}};
}

LayerTensors LayerTensors::under(std::string_view module) const {
  LayerTensors inside = *this;
  inside.module_ = join_name(module_, module);
  return inside;
}

const TensorSpec* LayerTensors::find(std::string_view name) const {
  const auto found = std::ranges::find(specs_, join_name(module_, name), &TensorSpec::name);
  return found == specs_.end() ? nullptr : &*found;
}

std::string LayerTensors::full_name(std::string_view name) const {
  return join_name(layer_, join_name(module_, name));
}

std::vector<float> LayerTensors::array(std::string_view name) const {
  const TensorSpec* spec = find(name);
  if (spec == nullptr) return {};
  const Weights& tensors = loader_.checkpoint_.tensors();
  const std::string full = full_name(name);
  if (spec->kind == TensorSpec::Kind::kTaps) {
    const std::int64_t channels = spec->rows;
    const std::int64_t taps = spec->columns;
    // PyTorch's shape and MLX's have the same order.
    const std::vector<float> stored =
        import_floats(tensors, full, channels * taps, {{channels, 1, taps}, {channels, taps, 1}});
    std::vector<float> by_tap(stored.size());
    for (std::int64_t i = 0; i < channels * taps; ++i)
      by_tap[i % taps * channels + i / taps] = stored[i];
    return by_tap;
  }
  std::vector<float> values = import_floats(tensors, full, spec->rows);
  const float offset = spec->kind == TensorSpec::Kind::kNorm ? loader_.norm_offset(full) : 0;
  for (float& value : values) value += offset;
  return values;
}

StoredProjection LayerTensors::matrix(std::string_view name) const {
  const TensorSpec& spec = *find(name);
  const std::string full = full_name(name);
  if (spec.needs_bias && !loader_.checkpoint_.tensors().contains(full + ".bias"))
    refuse("{}.bias is missing, though config.json or the family gives attention biases", full);
  return loader_.matrix(full, spec.rows, spec.columns);
}

SlotContents LayerTensors::fuse(std::string_view name, const SlotContents& matrices) const {
  const std::string full = full_name(name);
  SlotContents fused;
  for (std::span left = matrices; !left.empty();) {
    std::size_t count = 1;
    while (count < left.size() && can_stack(left.first(count + 1))) ++count;
    fused.push_back(loader_.converted(loader_.role_of(full), full,
                                      count > 1 ? stack(left.first(count)) : left.front()));
    left = left.subspan(count);
  }
  return fused;
}

SlotContents LayerTensors::linear(std::initializer_list<std::string_view> names) const {
  SlotContents matrices;
  for (const std::string_view name : names) {
    if (find(name) != nullptr) matrices.push_back(matrix(name));
  }
  return fuse(*names.begin(), matrices);
}

NgramTable LayerTensors::ngram_table(const NgramSpec& spec) const {
  return {loader_.checkpoint_, full_name(kNgramTable), spec};
}

}  // namespace switchglu::nn
