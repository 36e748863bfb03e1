// The public layers. They check their tensors, and leave the work to the modules beside this file.

#include <algorithm>
#include <utility>

#include "checkpoint/declared_layer.h"
#include "checkpoint/export.h"
#include "checkpoint/import.h"
#include "core/refuse.h"
#include "nn/moe.h"
#include "nn/offload/offloaded_layer.h"
#include "ops/activation.h"
#include "ops/operands.h"
#include "switchglu/moe_block.h"
#include "switchglu/switch_linear.h"

namespace switchglu {

namespace {

/// What a layer's calls have in common, besides its weights.
struct Settings {
  Device device;
  bool batch_invariant;
  bool quantizes_activations;
  // An update's tensors have the first ones' layout, which their shapes do not show.
  std::optional<std::string> quantization_config;
  std::optional<bool> interleaved;

  explicit Settings(const LoadOptions& options)
      : device(options.device),
        batch_invariant(options.batch_invariant),
        quantizes_activations(asks_for_8_bits(options.act_bits)),
        quantization_config(options.quantization_config),
        interleaved(options.interleaved) {}

  [[nodiscard]] OpContext context(const Options& options, void* stream = nullptr) const {
    return {stream, nullptr, options, batch_invariant, quantizes_activations};
  }
  [[nodiscard]] std::string describe() const {
    return std::string(batch_invariant ? ", batch invariant" : "") +
           (quantizes_activations ? ", 8-bit activations" : "");
  }
  /// Returns the descriptor of a module with these settings, but for the range of its scales.
  template <class Module>
  [[nodiscard]] Descriptor layout_of(const Module& module) const {
    Descriptor descriptor{batch_invariant ? 1 : 0, quantizes_activations ? 1 : 0};
    module.append_to(descriptor);
    return descriptor;
  }

  /// Returns an update's options, with these settings and `activation` where it has none.
  [[nodiscard]] LoadOptions complete(LoadOptions options, const Activation& activation) const {
    options.device = device;
    if (!options.quantization_config) options.quantization_config = quantization_config;
    if (!options.interleaved) options.interleaved = interleaved;
    options.batch_invariant |= batch_invariant;
    if (!options.act_bits && quantizes_activations) options.act_bits = 8;
    if (options.activation.value_or(activation.kind) != activation.kind) return options;
    options.activation = activation.kind;
    if (!options.swiglu_alpha && has_alpha(activation.kind))
      options.swiglu_alpha = activation.alpha;
    if (!options.swiglu_limit && has_limit(activation.kind))
      options.swiglu_limit = activation.limit;
    return options;
  }
};

/// Returns the settings of `what`, which keeps its weights on its device.
Settings resident_settings(const LoadOptions& options, std::string_view what) {
  if (options.cached_experts) refuse("cached_experts is given, but {} does not take it", what);
  return Settings(options);
}

/// The new weights are packed apart first, so that all their checks precede the first write.
template <class State>
void overwrite(const State& old, const State& fresh) {
  if (fresh.layout() != old.layout()) {
    refuse("the update has {}: expected {}", fresh.describe_all(), old.describe_all());
  }
  old.packed().overwrite_with(fresh.packed(), old.device, old.quantizes_activations);
}

/// Refuses tensors whose shapes, types, devices or addresses do not fit a layer of `inputs` and
/// `outputs`, and returns them as a call.
ExpertCall check_call(const TensorView& x, const TensorView& indices,
                      const std::optional<TensorView>& scores, const MutableTensorView& y,
                      Device device, std::int64_t inputs, std::int64_t outputs, bool x_per_pair) {
  if (indices.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  const Ids ids = ids_of("indices", indices);
  if (scores) check_float("scores", scores->dtype);
  check_like("y", y.dtype, "x", x.dtype);

  const Shape& pairs = indices.shape;
  const Shape tokens = without_last(pairs);
  const Shape x_shape = with_last(x_per_pair ? pairs : tokens, inputs);
  if (x.shape != x_shape) {
    refuse("x has shape {}: expected {} for indices of shape {} and a layer of {} inputs",
           to_string(x.shape), to_string(x_shape), to_string(pairs), inputs);
  }
  const Operands operands{"y", y, "the layer", device};
  operands.check_input("x", x, x_shape);
  operands.check_input("indices", indices, pairs);
  if (scores) operands.check_input("scores", *scores, pairs);
  operands.check_result(with_last(scores ? tokens : pairs, outputs));
  return {.dtype = x.dtype,
          .routing = {.ids = ids,
                      .scores = scores ? scores->data : nullptr,
                      .score_type = scores ? scores->dtype : DType::kFloat32,
                      .top_k = static_cast<int>(pairs[-1])},
          .x = x.data,
          .x_per_pair = x_per_pair,
          .y = y.data};
}

IdMap check_expert_map(const TensorView& map, const MutableTensorView& y, Device device) {
  if (map.shape.rank() != 1 || map.shape[0] == 0) {
    refuse("expert_map has shape {}: expected an entry for each of the model's experts",
           to_string(map.shape));
  }
  Operands{"y", y, "the layer", device}.check_input("expert_map", map);
  return {ids_of("expert_map", map), count_of("expert_map", map.shape[0], "entries")};
}

nn::CallShape shape_of(const TensorView& x, const TensorView& indices) {
  return {without_last(indices.shape).elements(), indices.shape[-1], x.dtype};
}

constexpr std::string_view kLoneProjection = "a lone projection has nothing to fuse";

/// Refuses an `x` that does not fit the block, and returns its number of tokens.
std::int64_t tokens_of(const MoeBlock& block, const TensorView& x) {
  if (x.shape.rank() == 0 || x.shape[-1] != block.hidden_size()) {
    refuse("x has shape {}: expected [..., {}]", to_string(x.shape), block.hidden_size());
  }
  if (x.device != block.device()) {
    refuse("x is on {}, but the block is on {}", to_string(x.device), to_string(block.device()));
  }
  return without_last(x.shape).elements();
}

/// Plans a block's call, and calls `visit(first token, count, plan, context)` for each chunk.
template <class Visit>
void for_each_chunk(const nn::Moe& moe, std::int64_t tokens, DType dtype, const Context& lent,
                    OpContext context, const Visit& visit) {
  const nn::Moe::Plan plan = moe.plan(tokens, dtype, context);
  if (tokens > 0) context.workspace = get_workspace(lent, plan.workspace_bytes);
  for (std::int64_t first = 0; first < tokens; first += plan.shape.tokens) {
    visit(first, static_cast<int>(std::min(plan.shape.tokens, tokens - first)), plan, context);
  }
}

}  // namespace

struct SwitchGLU::State : Settings {
  State(const StoredGlu& stored, const LoadOptions& options)
      : Settings(options),
        offloaded(options.cached_experts ? std::make_unique<nn::OffloadedLayer>(stored, options)
                                         : nullptr),
        buffer(offloaded ? offloaded->host().buffer()
                         : nn::pack(nn::Experts::contents_of(stored), options, {},
                                    nn::Experts::slot_maps_of(stored))),
        experts(offloaded
                    ? offloaded->host().on_device()
                    : nn::Experts(buffer.matrices, buffer.integers, stored.activation, device)) {}
  State(const State& other, const void* weights)
      : Settings(other),
        buffer(other.buffer.relocated(weights)),
        experts(buffer.matrices, buffer.integers, other.experts.activation(), device) {}

  [[nodiscard]] const nn::PackedBuffer& packed() const { return buffer; }
  [[nodiscard]] Descriptor layout() const { return layout_of(experts); }
  [[nodiscard]] std::string describe_all() const { return experts.describe() + describe(); }

  [[nodiscard]] CallPlan plan(const nn::CallShape& shape, const OpContext& own) const {
    return offloaded ? nn::ExpertCache::plan(offloaded->host(), shape, own)
                     : experts.plan(shape, own);
  }
  [[nodiscard]] Plan explain(const CallPlan& plan, const nn::CallShape& shape,
                             const Options& options) const {
    Plan words = experts.explain(plan, shape.tokens, options);
    if (offloaded) words.reason += offloaded->explain(shape, batch_invariant);
    return words;
  }
  void check_resident(std::string_view action) const {
    if (offloaded) refuse("a layer with cached_experts cannot be {}: load it anew", action);
  }

  std::unique_ptr<nn::OffloadedLayer> offloaded;
  nn::PackedBuffer buffer;
  nn::Experts experts;
};

SwitchGLU::SwitchGLU(std::shared_ptr<const State> state) : state_(std::move(state)) {}

SwitchGLU SwitchGLU::load(const std::filesystem::path& path, std::string_view prefix,
                          const LoadOptions& options) {
  const Checkpoint checkpoint(path);
  return SwitchGLU(checkpoint.read_consistently(
      [&] { return std::make_shared<State>(import_glu(checkpoint, prefix, options), options); }));
}

SwitchGLU SwitchGLU::from_weights(const Weights& weights, std::string_view prefix,
                                  const LoadOptions& options) {
  return SwitchGLU(std::make_shared<State>(import_glu(weights, prefix, options), options));
}

Verdict SwitchGLU::supports(const LayerShape& shape, DType dtype, const LoadOptions& options) {
  try {
    check_float("x", dtype);
    const OpContext context = Settings(options).context({});
    for (const GluSpec& spec : declared_specs(shape, dtype, options))
      nn::plan_call(spec, {1, shape.top_k, dtype}, options.device, context);
  } catch (const InvalidInput& refusal) {
    return {false, refusal.what()};
  }
  return {true, "it is supported"};
}

void SwitchGLU::update(const Weights& weights, std::string_view prefix,
                       const LoadOptions& options) {
  state_->check_resident("updated");
  resident_settings(options, "an update");
  overwrite(*state_,
            *from_weights(weights, prefix, state_->complete(options, activation())).state_);
}

Plan SwitchGLU::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  const nn::CallShape shape{tokens, top_k, dtype};
  return state_->explain(state_->plan(shape, state_->context(options)), shape, options);
}

void SwitchGLU::forward(const TensorView& x, const TensorView& indices,
                        const std::optional<TensorView>& scores, const MutableTensorView& y,
                        const Context& context, const Options& options,
                        const std::optional<TensorView>& expert_map) const {
  ExpertCall call =
      check_call(x, indices, scores, y, device(), hidden_size(), hidden_size(), false);
  if (expert_map) call.routing.expert_map = check_expert_map(*expert_map, y, device());
  nn::CallShape shape = shape_of(x, indices);
  shape.mapped_experts = call.routing.expert_map.size;
  OpContext own = state_->context(options, context.stream);
  const CallPlan plan = state_->plan(shape, own);
  if (shape.tokens > 0) own.workspace = get_workspace(context, plan.workspace_bytes);
  if (options.trace) nn::trace(state_->explain(plan, shape, options), shape, device());
  state_->offloaded ? state_->offloaded->forward(call, shape.tokens, plan, own)
                    : state_->experts.forward(call, shape.tokens, plan, own);
}

SwitchGLU SwitchGLU::relocated(const void* weights) const {
  state_->check_resident("relocated");
  return SwitchGLU(std::make_shared<State>(*state_, weights));
}

OwnedWeights SwitchGLU::unpack(Device device) const {
  const nn::Experts& experts =
      state_->offloaded ? state_->offloaded->host().on_host() : state_->experts;
  return export_glu(experts.unpack(), device);
}

std::int64_t SwitchGLU::num_experts() const { return state_->experts.count(); }
std::int64_t SwitchGLU::hidden_size() const { return state_->experts.hidden_size(); }
std::int64_t SwitchGLU::intermediate_size() const { return state_->experts.intermediate_size(); }
Activation SwitchGLU::activation() const { return state_->experts.activation(); }
Device SwitchGLU::device() const { return state_->experts.device(); }
std::size_t SwitchGLU::weight_bytes() const { return state_->buffer.bytes; }

std::optional<ExpertCacheUsage> SwitchGLU::expert_cache() const {
  return state_->offloaded ? std::optional(state_->offloaded->usage()) : std::nullopt;
}

Descriptor SwitchGLU::descriptor() const {
  Descriptor descriptor = state_->layout();
  state_->packed().append_ranges_to(descriptor);
  return descriptor;
}

std::string to_string(const SwitchGLU& layer) { return layer.state_->describe_all(); }

struct SwitchLinear::State : Settings {
  State(const StoredProjection& stored, const LoadOptions& options)
      : Settings(resident_settings(options, "a SwitchLinear")),
        buffer(nn::pack(std::array{nn::SlotContents{stored}}, options)),
        weights(buffer.matrices.front()) {}

  nn::PackedBuffer buffer;
  PackedMatrix weights;
};

SwitchLinear::SwitchLinear(std::shared_ptr<const State> state) : state_(std::move(state)) {}

SwitchLinear SwitchLinear::from_weights(const Weights& weights, std::string_view name,
                                        const LoadOptions& options) {
  return SwitchLinear(std::make_shared<State>(import_projection(weights, name, options), options));
}

Plan SwitchLinear::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return nn::explain(nn::plan_call(state_->weights.spec, {tokens, top_k, dtype}, device(),
                                   state_->context(options)),
                     tokens, kLoneProjection);
}

void SwitchLinear::forward(const TensorView& x, const TensorView& indices,
                           const MutableTensorView& y, const Context& context,
                           const Options& options) const {
  ExpertCall call = check_call(x, indices, {}, y, device(), in_features(), out_features(),
                               x.shape.rank() > indices.shape.rank());
  call.routing.experts = static_cast<int>(num_experts());
  const nn::CallShape shape = shape_of(x, indices);
  OpContext own = state_->context(options, context.stream);
  const CallPlan plan = nn::plan_call(state_->weights.spec, shape, device(), own);
  if (shape.tokens > 0) own.workspace = get_workspace(context, plan.workspace_bytes);
  if (options.trace) nn::trace(nn::explain(plan, shape.tokens, kLoneProjection), shape, device());
  for (std::int64_t first = 0; first < shape.tokens; first += plan.chunk_tokens) {
    const std::int64_t count = std::min<std::int64_t>(plan.chunk_tokens, shape.tokens - first);
    nn::run_chunk(backend_for(device()), state_->weights,
                  nn::chunk_of(call, first, count, in_features(), out_features()), plan, own);
  }
}

std::int64_t SwitchLinear::num_experts() const { return state_->weights.spec.experts; }
std::int64_t SwitchLinear::in_features() const { return state_->weights.spec.columns; }
std::int64_t SwitchLinear::out_features() const { return state_->weights.spec.rows; }
Device SwitchLinear::device() const { return state_->device; }

struct MoeBlock::State : Settings {
  State(const StoredBlock& stored, const LoadOptions& options)
      : Settings(resident_settings(options, "a MoeBlock")), moe(stored, options) {}
  State(const State& other, const void* weights) : Settings(other), moe(other.moe, weights) {}

  [[nodiscard]] const nn::PackedBuffer& packed() const { return moe.buffer(); }
  [[nodiscard]] Descriptor layout() const { return layout_of(moe); }
  [[nodiscard]] std::string describe_all() const { return moe.describe() + describe(); }

  nn::Moe moe;
};

MoeBlock::MoeBlock(std::shared_ptr<const State> state) : state_(std::move(state)) {}

MoeBlock MoeBlock::load(const std::filesystem::path& path, std::string_view prefix,
                        const LoadOptions& options, const std::optional<RoutingRule>& rule) {
  const Checkpoint checkpoint(path);
  return MoeBlock(checkpoint.read_consistently([&] {
    return std::make_shared<State>(import_block(checkpoint, prefix, rule, options), options);
  }));
}

MoeBlock MoeBlock::from_weights(const Weights& weights, std::string_view prefix,
                                const RoutingRule& rule, const LoadOptions& options) {
  return MoeBlock(std::make_shared<State>(import_block(weights, prefix, rule, options), options));
}

void MoeBlock::update(const Weights& weights, std::string_view prefix, const LoadOptions& options) {
  overwrite(*state_,
            *from_weights(weights, prefix, rule(), state_->complete(options, activation())).state_);
}

Plan MoeBlock::plan(std::int64_t tokens, DType dtype, const Options& options) const {
  return state_->moe.explain(state_->moe.plan(tokens, dtype, state_->context(options)), tokens,
                             options);
}

void MoeBlock::forward(const TensorView& x, const MutableTensorView& y, const Context& context,
                       const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  check_like("y", y.dtype, "x", x.dtype);
  const Operands operands{"y", y, "the block", device()};
  operands.check_input("x", x);
  operands.check_result(x.shape);
  const nn::Moe& moe = state_->moe;
  for_each_chunk(
      moe, tokens, x.dtype, context, state_->context(options, context.stream),
      [&](std::int64_t first, int count, const nn::Moe::Plan& plan, const OpContext& own) {
        if (options.trace && first == 0)
          nn::trace(moe.explain(plan, tokens, options), {tokens, plan.shape.top_k, x.dtype},
                    device());
        const void* chunk = element_at(x, first * hidden_size());
        moe.route(chunk, count, plan, own);
        moe.apply(chunk, count, element_at(y, first * hidden_size()), plan, own);
      });
}

void MoeBlock::route(const TensorView& x, const Routes& routes, const Context& context,
                     const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  const TopKOutput all = check_routes(routes, rule().top_k, "x", x);
  for_each_chunk(
      state_->moe, tokens, x.dtype, context, state_->context(options, context.stream),
      [&](std::int64_t first, int count, const nn::Moe::Plan& plan, const OpContext& own) {
        const TopKOutput chunk{all.ids + first * all.stride, all.scores + first * all.stride,
                               all.stride};
        state_->moe.route(element_at(x, first * hidden_size()), count, chunk, plan, own);
      });
}

MoeBlock MoeBlock::relocated(const void* weights) const {
  return MoeBlock(std::make_shared<State>(*state_, weights));
}

OwnedWeights MoeBlock::unpack(Device device) const {
  return export_block(state_->moe.unpack(), device);
}

std::int64_t MoeBlock::num_experts() const { return state_->moe.router().experts(); }
std::int64_t MoeBlock::hidden_size() const { return state_->moe.experts().hidden_size(); }
Activation MoeBlock::activation() const { return state_->moe.experts().activation(); }
RoutingRule MoeBlock::rule() const { return state_->moe.router().rule; }
Device MoeBlock::device() const { return state_->device; }
std::size_t MoeBlock::weight_bytes() const { return state_->moe.weight_bytes(); }

Descriptor MoeBlock::descriptor() const {
  Descriptor descriptor = state_->layout();
  state_->packed().append_ranges_to(descriptor);
  return descriptor;
}

std::string to_string(const MoeBlock& block) { return block.state_->describe_all(); }

}  // namespace switchglu
