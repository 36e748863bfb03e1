#include "nn/decoder/decoder.h"

#include <algorithm>
#include <utility>

#include "core/refuse.h"
#include "ops/operands.h"
#include "ops/rows.h"
#include "ops/scale_range.h"

namespace switchglu::nn {

namespace {

using Stage = Observer::Stage;
using Mixer = decltype(DecoderLayer::mixer);

Mixer make_mixer(const AttentionSpec& spec, const LayerTensors& tensors, Device device) {
  return SelfAttention(spec, tensors, device);
}
Mixer make_mixer(const DeltaNetSpec& spec, const LayerTensors& tensors, Device device) {
  return DeltaNet(spec, tensors, device);
}

}  // namespace

/// The parts take turns with what these arrays leave of the workspace.
struct Decoder::Workspace {
  Workspace(const ModelSpec& spec, const Forward& pass) : arena(pass.context.workspace) {
    const std::int64_t streams = std::int64_t{pass.batch.tokens} * spec.streams;
    residual.values = pass.hidden != nullptr && !pass.only_appends
                          ? pass.hidden
                          : arena.take<float>(streams * spec.hidden_size);
    if (spec.low_rank > 0) residual.injections = arena.take<float>(streams);
    residual.squares =
        arena.take<float>(DeferredNorm::kMaxTokens * spec.hidden_size / DeferredNorm::kRunColumns);
    residual.exchange = arena.take<std::byte>(GemvChain::exchange_bytes(
        std::min(pass.batch.tokens, GemvChain::kMaxTokens), spec.low_rank > 0));
    for (void** array : {&residual.x, &residual.y})
      *array = pass.take_rows(arena, spec.hidden_size);
    if (spec.residual != ModelSpec::Residual::kSandwich) return;
    for (void** array : {&residual.experts_x, &residual.experts_y, &residual.router_x})
      *array = pass.take_rows(arena, spec.hidden_size);
  }

  Arena arena;
  Residual residual;
};

template <class Visit>
void Decoder::for_each_part(const Visit& visit) const {
  if (mtp_input_) visit(*mtp_input_);
  for (const Connection& connection : connections_) std::visit(visit, connection);
  for (const DecoderLayer& layer : layers_) {
    if (layer.ngrams) visit(*layer.ngrams);
    std::visit(visit, layer.mixer);
  }
}

Decoder::Decoder(const Loader& loader, const ModelOptions& options, bool offloads)
    : spec_(loader.spec()),
      device_(options.device),
      dtype_(options.dtype.value_or(device_ == Device::cpu() ? DType::kFloat32 : loader.dtype())),
      batch_invariant_(options.batch_invariant),
      quantizes_activations_(asks_for_8_bits(options.act_bits)) {
  check_float("dtype", dtype_);
  load_embedding_and_head(loader);
  load_layers(loader, offloads, options.progress);
}

Decoder::Decoder(const Loader& loader, const Decoder& model)
    : spec_(loader.spec()),
      device_(model.device_),
      dtype_(model.dtype_),
      batch_invariant_(model.batch_invariant_),
      quantizes_activations_(model.quantizes_activations_),
      embedding_(model.embedding_),
      embedding_memory_(model.embedding_memory_),
      lm_head_(model.lm_head_) {
  mtp_input_.emplace(loader.mtp_input(), device_);
  load_layers(loader, false, {});
}

void Decoder::load_layers(const Loader& loader, bool offloads,
                          const decltype(ModelOptions::progress)& progress) {
  const Checkpoint& checkpoint = loader.checkpoint();
  const auto count = static_cast<int>(spec_.layers.size());
  for (int index = 0; index < count; ++index) {
    checkpoint.release();
    const LayerSpec& layer = spec_.layers[index];
    const LayerTensors tensors = loader.layer(index);
    for (const int number : {2 * index, 2 * index + 1})
      connections_.push_back(make_connection(loader, number, device_));
    std::optional<NgramLayer> ngrams;
    if (layer.ngrams) ngrams.emplace(*layer.ngrams, tensors, device_);
    layers_.push_back(
        {std::move(ngrams),
         std::visit([&](const auto& spec) { return make_mixer(spec, tensors, device_); },
                    layer.mixer),
         FeedForward(loader.feed_forward(index), device_, offloads)});
    if (const std::optional<Moe>& moe = layers_.back().feed_forward.moe(); moe && offloads)
      host_experts_.push_back(moe->host_experts());
    if (progress) progress(index + 1, count);
  }
  connections_.push_back(make_connection(loader, 2 * count, device_));
  token_bytes_ = lm_head_.matrices.front().spec.expert_bytes();
  for_each_part([&](const auto& part) { token_bytes_ += part.weights().token_bytes(); });
  for (const DecoderLayer& layer : layers_) token_bytes_ += layer.feed_forward.token_bytes();
  checkpoint.release();
}

void Decoder::load_embedding_and_head(const Loader& loader) {
  const StoredProjection table = loader.embedding();
  const OwnedMatrix stored = to_host(table.spec, table.read(0));
  StoredMatrix on_device{.global_scale = stored.global_scale};
  for (const auto& [part, row_bytes] : parts_of(table.spec)) {
    const std::int64_t bytes = table.spec.rows * row_bytes;
    if (bytes == 0) continue;
    const std::span values(stored.*part, bytes);
    on_device.*part = embedding_memory_.emplace_back(upload<std::byte>(device_, values)).get();
    embedding_bytes_ += bytes;
  }
  embedding_ = {table.spec.format, on_device};

  const SlotContents head{loader.head().value_or(table)};
  if (head[0].spec.has_bias && spec_.logit_scale != 1)
    refuse("lm_head.bias has no place in a model that scales its logits");
  lm_head_ = pack({&head, 1}, {.device = device_});
}

int Decoder::top_k() const {
  int most = 1;
  for (const DecoderLayer& layer : layers_) {
    if (const std::optional<Moe>& moe = layer.feed_forward.moe())
      most = std::max(most, moe->router().rule.top_k);
  }
  return most;
}

std::size_t Decoder::weight_bytes() const {
  std::size_t bytes = embedding_bytes_ + lm_head_.bytes;
  for_each_part([&](const auto& part) { bytes += part.weights().bytes(); });
  for (const DecoderLayer& layer : layers_) bytes += layer.feed_forward.weight_bytes();
  return bytes;
}

std::size_t Decoder::lay_out_cache(void* buffer, const CacheShape& shape,
                                   std::vector<StateArray>* arrays) const {
  const Forward pass = begin_pass({}, shape, nullptr, {});
  CacheArena cache(buffer, shape, arrays);
  for_each_part([&](const auto& part) {
    if constexpr (requires { part.take_state(pass, cache); }) part.take_state(pass, cache);
  });
  return cache.used();
}

std::size_t Decoder::ngram_bytes() const {
  std::size_t columns = 0;
  for (const DecoderLayer& layer : layers_)
    columns += layer.ngrams ? layer.ngrams->table_columns() : 0;
  return columns * size_of(dtype_);
}

void Decoder::look_up_ngrams(const Batch& batch, const Segment& segment,
                             std::span<const int> ids) const {
  std::byte* rows = batch.ngrams;
  for (const DecoderLayer& layer : layers_) {
    if (!layer.ngrams) continue;
    const std::size_t row_bytes = layer.ngrams->table_columns() * size_of(dtype_);
    layer.ngrams->table().look_up(ids, segment.position, dtype_, rows + segment.first * row_bytes);
    rows += batch.tokens * row_bytes;
  }
}

Forward Decoder::begin_pass(const Batch& batch, const CacheShape& cache, void* stream,
                            const Options& options) const {
  return {backend_for(device_),
          {stream, nullptr, options, batch_invariant_, quantizes_activations_},
          dtype_,
          batch,
          cache};
}

std::pair<Plan, CallShape> Decoder::explain(int index, std::int64_t tokens, const Options& options,
                                            ExpertCache* cache) const {
  const auto count = static_cast<int>(std::min<std::int64_t>(tokens, kMaxChunkPairs));
  Forward pass = begin_pass({.tokens = count}, {}, nullptr, options);
  pass.expert_cache = cache;
  auto [plan, shape] = layers_[index].feed_forward.explain(pass, tokens);
  float stand_in = 0;  // A norm without a residual would be no norm.
  if (chain_of(pass, index, {.values = &stand_in, .injections = &stand_in})) {
    plan.kernel = "persistent";
    plan.reason = "so few tokens take one kernel from a mixer's core to the next one's";
  }
  return {plan, shape};
}

std::vector<Plan> Decoder::plan(std::int64_t tokens, const Options& options) const {
  std::vector<Plan> plans(layers_.size());
  for (int index = 0; Plan& each : plans) each = explain(index++, tokens, options).first;
  return plans;
}

void Decoder::trace(std::int64_t tokens, const Options& options, ExpertCache* cache) const {
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const auto [plan, shape] = explain(index, tokens, options, cache);
    nn::trace(plan, shape, device_);
  }
}

std::size_t Decoder::workspace_bytes(const Forward& pass) const {
  const int tokens = pass.batch.tokens;
  std::size_t bytes =
      gemm_workspace_bytes(pass.backend, {lm_head_.matrices.front(), tokens, dtype_});
  for_each_part([&](const auto& part) { bytes = std::max(bytes, part.workspace_bytes(pass)); });
  for (const DecoderLayer& layer : layers_)
    bytes = std::max(bytes, layer.feed_forward.explain(pass, tokens).first.workspace_bytes);
  return Workspace(spec_, pass).arena.used() + bytes;
}

/// The connection to the head picks its rows, and n-grams come between a part and its connection.
const Connection* Decoder::fusable(int number) const {
  const bool is_apart =
      number >= 2 * std::ssize(layers_) || (number % 2 == 0 && layers_[number / 2].ngrams);
  return is_apart ? nullptr : &connections_[number];
}

DeferredNorm Decoder::as_deferred(int number, const Residual& residual) const {
  const auto* norm = std::get_if<PreNorm>(fusable(number));
  return norm == nullptr ? DeferredNorm{} : norm->deferred(residual);
}

DeferredNorm Decoder::deferred_norm(const Forward& pass, int number,
                                    const Residual& residual) const {
  if (pass.batch.tokens > DeferredNorm::kMaxTokens) return {};
  const DeferredNorm norm = as_deferred(number, residual);
  return norm && layers_[(number - 1) / 2].feed_forward.defers_norms(pass) ? norm : DeferredNorm{};
}

/// The profiler times the parts one by one.
std::optional<GemvChain> Decoder::chain_of(const Forward& pass, int index,
                                           const Residual& residual) const {
  if (pass.batch.tokens > GemvChain::kMaxTokens || pass.context.options.profile)
    return std::nullopt;
  ChainStreams streams;
  if (spec_.low_rank > 0) streams.injections = residual.injections;
  const auto join = [&](int number, ChainStreams::LowRank& low_rank) {
    const auto* hyper = std::get_if<HyperConnection>(fusable(number));
    return hyper != nullptr ? hyper->join(low_rank, residual) : as_deferred(number, residual);
  };
  const DeferredNorm norm = join(2 * index + 1, streams.before_experts);
  const DeferredNorm next_norm = join(2 * index + 2, streams.before_inputs);
  const Projections own(layers_[index].mixer_weights(), pass);
  GemvChain chain{
      .output_projection = own.output.gemm(pass, 0, own.mixed, nullptr, {.output = norm}),
      .y = residual.y,
      .streams = streams,
      .exchange = residual.exchange,
      .number = residual.chains};
  if (!norm || !layers_[index].feed_forward.join(chain, pass)) return std::nullopt;

  if (next_norm) {
    const Projections next(layers_[index + 1].mixer_weights(), pass);
    GemvChain longer = chain;
    longer.input_count = next.input.gemm_count();
    longer.precedes_delta_rule = std::holds_alternative<DeltaNet>(layers_[index + 1].mixer);
    if (longer.input_count <= GemvChain::kMaxInputProjections) {
      for (int i = 0; i < longer.input_count; ++i)
        longer.input_projections[i] =
            next.input.gemm(pass, i, nullptr, next.projected, {next_norm});
      if (pass.backend.can_run(longer, pass.context)) return longer;
    }
  }
  return pass.backend.can_run(chain, pass.context) ? std::optional(chain) : std::nullopt;
}

void Decoder::connect(const Forward& pass, int number, Residual& residual, const int* rows) const {
  residual.norms = {std::exchange(residual.norms.output, {}),
                    deferred_norm(pass, number + 1, residual)};
  if (!residual.norms.input)
    std::visit([&](const auto& each) { each.forward(pass, residual, rows); }, connections_[number]);
  residual.has_result = true;
}

/// Only the tokens with logits need the last connection, unless the hidden states are wanted. Those
/// are the streams of a residual that has several, and otherwise the last norm's result.
const void* Decoder::finish_residual(const Forward& pass, Residual& residual) const {
  const Batch& batch = pass.batch;
  const auto last = static_cast<int>(connections_.size()) - 1;
  if (pass.hidden == nullptr) {
    Forward wanted = pass;
    wanted.batch.tokens = batch.logit_count;
    if (batch.logit_count > 0) connect(wanted, last, residual, batch.logit_rows);
    return residual.x;
  }
  connect(pass, last, residual);
  if (const auto* norm = std::get_if<PreNorm>(&connections_.back())) {
    Forward in_float32 = pass;
    in_float32.dtype = DType::kFloat32;
    norm->forward(in_float32, {.values = residual.values, .x = residual.values}, nullptr);
  }
  if (batch.logit_count > 0) {
    pass.run(GatherRows{.ids = {batch.logit_rows},
                        .id_count = batch.tokens,
                        .rows = batch.logit_count,
                        .row_bytes = spec_.hidden_size * static_cast<std::int64_t>(size_of(dtype_)),
                        .from = residual.x,
                        .to = residual.y});
  }
  return residual.y;
}

void Decoder::forward_layer(const Forward& pass, int index, CacheArena& states,
                            Residual& residual) const {
  const DecoderLayer& layer = layers_[index];
  Projections projections(layer.mixer_weights(), pass);
  const Forward gemms = pass.after(projections.arena);
  connect(pass, 2 * index, residual);
  if (!std::exchange(residual.is_projected, false)) {
    projections.input.forward(gemms, residual.x, projections.projected, &projections.output.first(),
                              {.input = residual.norms.input});
  }
  std::visit([&](const auto& mixer) { mixer.mix(pass, mixer.take_state(pass, states)); },
             layer.mixer);
  if (pass.only_appends) return;

  if (const std::optional<GemvChain> chain = chain_of(pass, index, residual)) {
    pass.backend.run_chain(*chain, pass.context);
    ++residual.chains;
    residual.norms.output = chain->input_projections.front().norms.input;
    residual.is_projected = chain->input_count > 0;
    return;
  }
  // The experts come sooner than the next mixer, but which of them is not known yet.
  const PackedMatrix& next =
      index + 1 == std::ssize(layers_)
          ? lm_head_.matrices.front()
          : layers_[index + 1].mixer_weights().linear(Projections::kInput).first();
  projections.output.forward(gemms, projections.mixed, residual.y, &next,
                             {.output = residual.norms.output});
  pass.begin(Stage::kRouter, index);
  connect(pass, 2 * index + 1, residual);
  layer.feed_forward.forward(pass, index, residual);
}

void Decoder::forward(const Forward& pass, void* cache, float* logits) const {
  const Batch& batch = pass.batch;
  Workspace workspace(spec_, pass);
  Residual& residual = workspace.residual;
  const Forward parts = pass.after(workspace.arena);
  CacheArena states(cache, pass.cache);
  const std::byte* ngrams = batch.ngrams;
  const auto count = static_cast<int>(layers_.size());

  pass.begin(Stage::kMixer, 0);
  const Embedding embedding{embedding_, spec_.hidden_size, spec_.embedding_scale, batch.tokens,
                            batch.ids,  residual.values,   spec_.streams};
  mtp_input_ ? mtp_input_->forward(parts, embedding) : parts.run(embedding);
  for (int index = 0; index < count; ++index) {
    const DecoderLayer& layer = layers_[index];
    if (layer.ngrams) {
      layer.ngrams->forward(parts, layer.ngrams->take_state(parts, states), residual, ngrams);
      ngrams += size_of(dtype_) * batch.tokens * layer.ngrams->table_columns();
      residual.has_result = false;
    }
    forward_layer(parts, index, states, residual);
    if (pass.only_appends) return;
    pass.begin(Stage::kMixer, index + 1);
  }
  const void* x = finish_residual(parts, residual);
  if (batch.logit_count == 0) return;
  run_gemm(pass.backend,
           {lm_head_.matrices.front(), batch.logit_count, dtype_, x, logits, DType::kFloat32},
           parts.context);
  if (spec_.logit_cap > 0)
    parts.run(SoftCap{std::int64_t{batch.logit_count} * spec_.vocab_size, spec_.logit_cap, logits});
}

}  // namespace switchglu::nn
