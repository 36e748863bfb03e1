#include "nn/decoder.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "core/refuse.h"
#include "ops/operands.h"
#include "ops/scale_range.h"

namespace switchglu::nn {

namespace {

using Stage = Observer::Stage;

PackedBuffer pack_attention(const StoredAttention& stored, const LoadOptions& options) {
  SlotContents matrices = stored.qkv_proj;
  matrices.push_back(stored.o_proj);
  std::vector<float> floats;
  for (const auto* list : {&stored.q_norm, &stored.k_norm, &stored.sinks})
    floats.insert(floats.end(), list->begin(), list->end());
  return pack({&matrices, 1}, options, floats);
}

std::byte* take_rows(Arena& arena, const Forward& pass, std::int64_t columns) {
  return arena.take<std::byte>(pass.batch.tokens * columns * static_cast<int>(size_of(pass.dtype)));
}

// What the decoder does with each kind of feed-forward.

Mlp make_module(const StoredGlu& stored, const LoadOptions& options) { return {stored, options}; }
Moe make_module(const StoredBlock& stored, const LoadOptions& options) { return {stored, options}; }

std::pair<Plan, CallShape> explain(const Mlp& mlp, std::int64_t tokens, DType dtype,
                                   const OpContext& context) {
  const CallShape shape{tokens, 1, dtype};
  return {mlp.experts().explain(mlp.experts().plan(shape, context), tokens, context.options),
          shape};
}

std::pair<Plan, CallShape> explain(const Moe& moe, std::int64_t tokens, DType dtype,
                                   const OpContext& context) {
  const Moe::Plan plan = moe.plan(tokens, dtype, context);
  return {moe.explain(plan, tokens, context.options), {tokens, plan.shape.top_k, dtype}};
}

std::pair<Plan, CallShape> explain(const DecoderLayer& layer, std::int64_t tokens,
                                   const Forward& pass) {
  return std::visit(
      [&](const auto& part) { return explain(part, tokens, pass.dtype, pass.context); },
      layer.feed_forward);
}

void forward(const Mlp& mlp, const Forward& pass, int layer, const void* x, void* y) {
  pass.begin(Stage::kExperts, layer);
  const CallPlan plan = mlp.experts().plan({pass.batch.tokens, 1, pass.dtype}, pass.context);
  mlp.experts().forward({.dtype = pass.dtype, .routing = {.top_k = 1}, .x = x, .y = y},
                        pass.batch.tokens, plan, pass.context);
}

/// A step is within one of the module's chunks.
void forward(const Moe& moe, const Forward& pass, int layer, const void* x, void* y) {
  const int tokens = pass.batch.tokens;
  const Moe::Plan plan = moe.plan(tokens, pass.dtype, pass.context);
  const TopKOutput routing = moe.route(x, tokens, plan, pass.context);
  if (pass.observer != nullptr) pass.observer->routed(layer, routing, tokens);
  pass.begin(Stage::kExperts, layer);
  moe.apply(x, tokens, y, plan, pass.context);
}

/// Returns the sum of `property(part)` over every layer's mixer and feed-forward.
template <class Property>
std::size_t sum_over_parts(std::span<const DecoderLayer> layers, const Property& property) {
  std::size_t sum = 0;
  for (const DecoderLayer& layer : layers)
    sum += std::visit(property, layer.mixer) + std::visit(property, layer.feed_forward);
  return sum;
}

}  // namespace

struct SelfAttention::Workspace {
  Workspace(const AttentionSpec& spec, const Forward& pass)
      : arena(pass.context.workspace),
        qkv(take_rows(arena, pass, spec.query_size() + 2 * spec.kv_size())),
        queries(take_rows(arena, pass, spec.query_size())),
        rest(pass.context.with_workspace(arena.take<std::byte>(0))) {}

  Arena arena;
  std::byte* qkv;  ///< later, attention's result
  void* queries;   ///< after RoPE
  OpContext rest;
};

SelfAttention::SelfAttention(const AttentionSpec& spec, float epsilon,
                             const StoredAttention& stored, const LoadOptions& options)
    : spec_(spec), epsilon_(epsilon), buffer_(pack_attention(stored, options)) {}

std::size_t SelfAttention::workspace_bytes(const Forward& pass) const {
  const Attention attention{.cache = {spec_.heads}};
  std::size_t bytes = pass.backend.workspace_bytes(&attention);
  for (const PackedMatrix& matrix : buffer_.matrices) {
    bytes = std::max(bytes,
                     gemm_workspace_bytes(pass.backend, {matrix, pass.batch.tokens, pass.dtype}));
  }
  return Workspace(spec_, pass).arena.used() + bytes;
}

void SelfAttention::forward(const Forward& pass, void* state, const void* x, void* y,
                            const PackedMatrix& next) const {
  const Batch& batch = pass.batch;
  const Workspace workspace(spec_, pass);
  const std::span qkv_proj = std::span(buffer_.matrices).first(buffer_.matrices.size() - 1);
  const PackedMatrix& o_proj = buffer_.matrices.back();
  const bool has_norm = spec_.qk_norm != QkNorm::kNone;
  const float* sinks = buffer_.floats + (has_norm ? spec_.query_size() + spec_.kv_size() : 0);

  RopeAppend rope{.cache = {spec_.heads, pass.dtype, state},
                  .parts = {{.norm = has_norm ? buffer_.floats : nullptr},
                            {.norm = has_norm ? buffer_.floats + spec_.query_size() : nullptr},
                            {}},
                  .norms_each_head = spec_.qk_norm == QkNorm::kEachHead,
                  .epsilon = epsilon_,
                  .clip = spec_.clip,
                  .cos_sin = pass.cos_sin[spec_.rope],
                  .count = batch.tokens,
                  .tokens = batch.positions,
                  .queries = workspace.queries};
  // The three parts lie side by side in one result, or one result after another.
  const bool is_stacked = qkv_proj.size() == 1;
  std::byte* part = workspace.qkv;
  for (std::size_t i = 0; i < std::size(rope.parts); ++i) {
    const PackedMatrix& matrix = qkv_proj[is_stacked ? 0 : i];
    if (i < qkv_proj.size())
      run_gemm(pass.backend, {matrix, batch.tokens, pass.dtype, x, part, pass.dtype, &o_proj},
               workspace.rest);
    rope.parts[i].data = part;
    rope.parts[i].stride = static_cast<int>(matrix.spec.rows);
    part += size_of(pass.dtype) * (i == 0 ? spec_.query_size() : spec_.kv_size()) *
            (is_stacked ? 1 : batch.tokens);
  }
  pass.backend.run(rope, workspace.rest);
  pass.backend.run(Attention{.cache = rope.cache,
                             .window = spec_.window,
                             .scale = spec_.scale,
                             .sinks = spec_.has_sinks ? sinks : nullptr,
                             .tile_count = batch.tile_count,
                             .decode_tokens = batch.decode_tokens,
                             .tiles = batch.tiles,
                             .pages = batch.page_tables,
                             .queries = workspace.queries,
                             .y = workspace.qkv},
                   workspace.rest);
  run_gemm(pass.backend, {o_proj, batch.tokens, pass.dtype, workspace.qkv, y, pass.dtype, &next},
           workspace.rest);
}

std::size_t SelfAttention::token_bytes() const {
  std::size_t bytes = 0;
  for (const PackedMatrix& matrix : buffer_.matrices) bytes += matrix.spec.expert_bytes();
  return bytes;
}

Mlp::Mlp(const StoredGlu& stored, const LoadOptions& options)
    : buffer_(pack(Experts::contents_of(stored), options)),
      experts_(buffer_.matrices, nullptr, stored.activation, options.device) {}

/// The parts take turns with what these arrays leave of the workspace.
struct Decoder::Workspace {
  Workspace(const ModelSpec& spec, const Forward& pass)
      : arena(pass.context.workspace),
        residual(arena.take<float>(std::int64_t{pass.batch.tokens} * spec.hidden_size)),
        x(take_rows(arena, pass, spec.hidden_size)),
        y(take_rows(arena, pass, spec.hidden_size)),
        parts(pass) {
    parts.context.workspace = arena.take<std::byte>(0);
  }

  Arena arena;
  float* residual;
  void* x;  ///< a part's input
  void* y;  ///< what it adds to the residual
  Forward parts;
};

Decoder::Decoder(const Checkpoint& checkpoint, const Loader& loader, const ModelOptions& options)
    : spec_(loader.spec()),
      device_(options.device),
      dtype_(options.dtype.value_or(device_ == Device::cpu() ? DType::kFloat32 : loader.dtype())),
      batch_invariant_(options.batch_invariant),
      quantizes_activations_(asks_for_8_bits(options.act_bits)) {
  check_float("dtype", dtype_);
  check_room("the model's weights", loader.estimate_bytes(), device_);
  const LoadOptions placement{.device = device_};
  {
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

    std::vector<float> norm = loader.final_norm();
    const SlotContents head{loader.head().value_or(table)};
    if (head[0].spec.has_bias && spec_.logit_scale != 1)
      refuse("lm_head.bias has no place in a model that scales its logits");
    for (float& weight : norm) weight *= spec_.logit_scale;
    head_ = pack({&head, 1}, placement, norm);
  }
  const auto count = static_cast<int>(spec_.layers.size());
  for (int index = 0; index < count; ++index) {
    checkpoint.release();
    const auto mixer = [&](const AttentionSpec& spec) -> decltype(DecoderLayer::mixer) {
      return SelfAttention(spec, spec_.norm_epsilon, loader.read(index, spec), placement);
    };
    const auto feed_forward = [&](const auto& spec) -> decltype(DecoderLayer::feed_forward) {
      return make_module(loader.read(index, spec), placement);
    };
    layers_.push_back({upload<float>(device_, loader.norms(index)),
                       std::visit(mixer, spec_.layers[index].mixer),
                       std::visit(feed_forward, spec_.layers[index].feed_forward)});
    if (options.progress) options.progress(index + 1, count);
  }
}

std::size_t Decoder::weight_bytes() const {
  return embedding_bytes_ + head_.bytes +
         sum_over_parts(layers_, [](const auto& part) { return part.weight_bytes(); });
}

std::size_t Decoder::token_bytes() const {
  return head_.matrices.front().spec.expert_bytes() +
         sum_over_parts(layers_, [](const auto& part) { return part.token_bytes(); });
}

std::size_t Decoder::page_bytes() const {
  std::size_t bytes = 0;
  for (const DecoderLayer& layer : layers_)
    bytes += std::visit([&](const auto& mixer) { return mixer.page_bytes(dtype_); }, layer.mixer);
  return bytes;
}

Forward Decoder::begin_pass(const Batch& batch, void* stream, const Options& options) const {
  return {backend_for(device_),
          {stream, nullptr, options, batch_invariant_, quantizes_activations_},
          dtype_,
          batch};
}

std::vector<Plan> Decoder::plan(std::int64_t tokens, const Options& options) const {
  std::vector<Plan> plans(layers_.size());
  std::ranges::transform(layers_, plans.begin(), [&](const DecoderLayer& layer) {
    return explain(layer, tokens, begin_pass({}, nullptr, options)).first;
  });
  return plans;
}

void Decoder::trace(std::int64_t tokens, const Options& options) const {
  for (const DecoderLayer& layer : layers_) {
    const auto [plan, shape] = explain(layer, tokens, begin_pass({}, nullptr, options));
    nn::trace(plan, shape, device_);
  }
}

std::size_t Decoder::workspace_bytes(const Forward& pass) const {
  std::size_t bytes =
      gemm_workspace_bytes(pass.backend, {head_.matrices.front(), pass.batch.tokens, dtype_});
  for (const DecoderLayer& layer : layers_) {
    const auto of_mixer = [&](const auto& mixer) { return mixer.workspace_bytes(pass); };

    bytes = std::max({bytes, std::visit(of_mixer, layer.mixer),
                      explain(layer, pass.batch.tokens, pass).first.workspace_bytes});
  }
  return Workspace(spec_, pass).arena.used() + bytes;
}

void Decoder::forward(const Forward& pass, std::byte* state, int pages, float* logits) const {
  const Batch& batch = pass.batch;
  const Workspace workspace(spec_, pass);
  const OpContext& context = workspace.parts.context;
  const auto add_and_norm = [&](const float* weights, const void* added) {
    return AddRmsNorm{.count = batch.tokens,
                      .columns = spec_.hidden_size,
                      .residual = workspace.residual,
                      .dtype = dtype_,
                      .x = added,
                      .x_scale = spec_.residual_scale,
                      .weights = weights,
                      .epsilon = spec_.norm_epsilon,
                      .y = workspace.x};
  };
  const auto count = static_cast<int>(layers_.size());
  const auto first_weights = [&](int index) -> const PackedMatrix& {
    if (index == count) return head_.matrices.front();
    return std::visit(
        [](const auto& mixer) -> const PackedMatrix& { return mixer.first_weights(); },
        layers_[index].mixer);
  };

  pass.begin(Stage::kMixer, 0);
  pass.backend.run(Embedding{embedding_, spec_.hidden_size, spec_.embedding_scale, batch.tokens,
                             batch.ids, workspace.residual},
                   context);
  for (int index = 0; index < count; ++index) {
    const DecoderLayer& layer = layers_[index];
    pass.backend.run(add_and_norm(layer.norms.get(), index == 0 ? nullptr : workspace.y), context);
    std::visit(
        [&](const auto& mixer) {
          // The experts come sooner than the next mixer, but which of them is not known yet.
          mixer.forward(workspace.parts, state, workspace.x, workspace.y, first_weights(index + 1));
          state += pages * mixer.page_bytes(dtype_);
        },
        layer.mixer);

    pass.begin(Stage::kRouter, index);
    pass.backend.run(add_and_norm(layer.norms.get() + spec_.hidden_size, workspace.y), context);
    std::visit(
        [&](const auto& part) {
          nn::forward(part, workspace.parts, index, workspace.x, workspace.y);
        },
        layer.feed_forward);
    pass.begin(Stage::kMixer, index + 1);
  }
  if (batch.logit_count == 0) return;
  AddRmsNorm last = add_and_norm(head_.floats, workspace.y);
  last.count = batch.logit_count;
  last.rows = batch.logit_rows;
  pass.backend.run(last, context);
  run_gemm(
      pass.backend,
      {head_.matrices.front(), batch.logit_count, dtype_, workspace.x, logits, DType::kFloat32},
      context);
}

void check_room(std::string_view what, std::size_t bytes, Device device) {
  const std::size_t free = backend_for(device).free_bytes();
  if (bytes <= free) return;
  refuse("{} would take {:.2f} GB, but {} has {:.2f} GB free", what,
         1e-9 * static_cast<double>(bytes), to_string(device), 1e-9 * static_cast<double>(free));
}

}  // namespace switchglu::nn
