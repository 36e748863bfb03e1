#include "switchglu/moe_block.h"

#include <algorithm>
#include <utility>

#include "backend/rows.h"
#include "core/arena.h"
#include "core/refuse.h"
#include "layer/backends.h"
#include "layer/block_weights.h"
#include "layer/experts.h"
#include "layer/operands.h"
#include "layer/packing.h"
#include "layer/route.h"

namespace switchglu {
namespace {

// Where the parts lie among the packed matrices.
constexpr std::size_t kRouterAt = 0;
constexpr std::size_t kExpertsAt = 1;
constexpr std::size_t kApartAt = 4;

PackedBuffer pack_block(const BlockWeights& weights, std::span<const float> selection_bias,
                        const LoadOptions& options) {
  const StoredGlu& experts = weights.experts;
  std::vector projections{&weights.router, &experts.gate, &experts.up, &experts.down};
  if (const auto& apart = weights.apart) {
    projections.insert(projections.end(), {&apart->gate, &apart->up, &apart->down});
  }
  return pack(projections, options, selection_bias);
}

}  // namespace

struct MoeBlock::State {
  State(const StoredBlock& stored, const LoadOptions& options)
      : State(stored, BlockWeights(stored), options) {}

  State(const StoredBlock& stored, const BlockWeights& weights, const LoadOptions& options)
      : buffer(pack_block(weights, stored.selection_bias, options)),
        experts(matrices(kExpertsAt), weights.experts.activation, options),
        rule(stored.rule),
        routed_experts(static_cast<int>(stored.router.spec.rows)),
        shared(weights.shared) {
    if (weights.apart) apart.emplace(matrices(kApartAt), weights.apart->activation, options);
  }

  State(const State& model, const void* weights) : State(model) {
    buffer = model.buffer.relocated(weights);
    experts = experts.over(matrices(kExpertsAt));
    if (apart) apart = apart->over(matrices(kApartAt));
  }

  [[nodiscard]] std::span<const PackedMatrix> matrices(std::size_t first) const {
    return std::span(buffer.matrices).subspan(first);
  }
  [[nodiscard]] const PackedMatrix& router() const { return buffer.matrices[kRouterAt]; }
  /// That a token has among `experts`.
  [[nodiscard]] int slots() const { return rule.top_k + (apart ? 0 : shared.count); }

  class Run;

  PackedBuffer buffer;
  Experts experts;
  std::optional<Experts> apart;
  RoutingRule rule;
  int routed_experts;
  SharedExperts shared;
};

/// One call, a chunk of tokens at a time. The router's product and the experts take turns with what
/// its own arrays leave of the workspace.
class MoeBlock::State::Run {
 public:
  /// With a null workspace it only finds the size.
  Run(const State& block, std::int64_t tokens, DType dtype, const Context& context,
      const Options& options)
      : block_(block), dtype_(dtype), options_(options), rest_(context) {
    constexpr std::int64_t kMostBytes = 256 << 20;
    const std::int64_t logits = block.router().spec.rows;
    const std::int64_t apart_columns = block.apart ? block.experts.spec().hidden() : 0;
    const std::int64_t chunk =
        std::min({tokens, kMostBytes / 4 / (logits + apart_columns), std::int64_t{kMaxChunkPairs}});
    const Request request = block.experts.request(chunk, 1, dtype, options);
    const std::size_t apart_bytes =
        block.apart ? choose(block.apart->spec(), request).kernel.workspace_bytes : 0;
    Request exact = request;
    exact.batch_invariant = true;  // Those kernels round no weight.
    product_ = choose(block.router().spec, exact);
    const Choice experts =
        choose(block.experts.spec(), block.experts.request(chunk, block.slots(), dtype, options));
    rest_.workspace_bytes =
        std::max({product_.kernel.workspace_bytes, experts.kernel.workspace_bytes, apart_bytes});

    Arena arena(context.workspace);
    const auto take_slots = [&](int count) {
      return Slots{arena.take<std::int32_t>(chunk * count), arena.take<float>(chunk * count),
                   count};
    };
    logits_ = arena.take<float>(chunk * logits);
    routed_ = take_slots(block.slots());
    apart_ = take_slots(block.apart ? 1 : 0);
    apart_y_ = arena.take<float>(chunk * apart_columns);
    workspace_bytes_ = arena.used() + rest_.workspace_bytes;
    rest_.workspace = arena.take<std::byte>(0);
  }

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// Calls `visit(first token, those tokens' x)` for each chunk.
  template <class Visit>
  void for_each_chunk(const TensorView& x, const Visit& visit) const {
    const std::int64_t hidden = x.shape[-1];
    const std::int64_t tokens = x.shape.elements() / hidden;
    for (std::int64_t first = 0; first < tokens; first += product_.chunk_tokens) {
      visit(first,
            TensorView{element_at(x, first * hidden),
                       dtype_,
                       {std::min<std::int64_t>(product_.chunk_tokens, tokens - first), hidden},
                       x.device});
    }
  }

  void route(const TensorView& x, const Slots& slots) const { select(x, slots, {}, {}); }

  void forward(const TensorView& x, void* y) const {
    const int top_k = block_.rule.top_k;
    const Slots folded{routed_.ids + top_k, routed_.scores + top_k, routed_.pitch};
    select(x, routed_, block_.shared, block_.apart ? apart_ : folded);
    run(block_.experts, x, routed_, y);
    if (!block_.apart) return;
    run(*block_.apart, x, apart_, apart_y_);
    backend_.run(Adding{dtype_, x.shape.elements(), apart_y_, y, rest_.stream});
  }

 private:
  void select(const TensorView& x, const Slots& routed, const SharedExperts& shared,
              const Slots& shared_slots) const {
    const auto tokens = static_cast<int>(x.shape[0]);
    const Selection selection{.rule = block_.rule,
                              .tokens = tokens,
                              .experts = block_.routed_experts,
                              .logits = logits_,
                              .pitch = static_cast<int>(block_.router().spec.rows),
                              .bias = block_.buffer.floats,
                              .routed = routed,
                              .shared = shared,
                              .shared_slots = shared_slots,
                              .stream = rest_.stream};
    backend_.run(block_.router(), {.path = product_.path,
                                   .kernel = product_.kernel,
                                   .dtype = dtype_,
                                   .x = x.data,
                                   .routing = {.tokens = tokens, .top_k = 1, .experts = 1},
                                   .y = logits_,
                                   .workspace = rest_.workspace,
                                   .stream = rest_.stream,
                                   .selection = &selection});
  }

  void run(const Experts& experts, const TensorView& x, const Slots& slots, void* y) const {
    const Shape pairs{x.shape[0], slots.pitch};
    experts.forward({x,
                     {slots.ids, DType::kInt32, pairs, x.device},
                     TensorView{slots.scores, DType::kFloat32, pairs, x.device},
                     {y, dtype_, x.shape, x.device}},
                    rest_, options_);
  }

  const State& block_;
  const Backend& backend_ = backend_for(block_.experts.device());
  DType dtype_;
  const Options& options_;
  Context rest_;
  Choice product_;
  float* logits_;
  Slots routed_, apart_;
  void* apart_y_;
  std::size_t workspace_bytes_;
};

namespace {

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

}  // namespace

MoeBlock::MoeBlock(std::shared_ptr<const State> state) : state_(std::move(state)) {}

MoeBlock MoeBlock::load(const std::filesystem::path& path, std::string_view prefix,
                        const LoadOptions& options, const std::optional<RoutingRule>& rule) {
  const Checkpoint checkpoint(path);
  return MoeBlock(
      std::make_shared<State>(import_block(checkpoint, prefix, rule, options), options));
}

MoeBlock MoeBlock::from_weights(const Weights& weights, std::string_view prefix,
                                const RoutingRule& rule, const LoadOptions& options) {
  return MoeBlock(std::make_shared<State>(import_block(weights, prefix, rule, options), options));
}

Plan MoeBlock::plan(std::int64_t tokens, DType dtype, const Options& options) const {
  Plan plan = state_->experts.plan(tokens, state_->slots(), dtype, options);
  plan.workspace_bytes = State::Run(*state_, tokens, dtype, {}, options).workspace_bytes();
  if (state_->shared.count > 0) {
    plan.reason += state_->apart ? "; the shared expert is unlike the others, and runs after them"
                                 : "; the shared expert runs among the others";
  }
  return plan;
}

void MoeBlock::forward(const TensorView& x, const MutableTensorView& y, const Context& context,
                       const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  check_like("y", y.dtype, "x", x.dtype);
  const Operands operands{"y", y, "the block", device()};
  operands.check_input("x", x);
  operands.check_result(x.shape);
  const State::Run run(*state_, tokens, x.dtype, context, options);
  if (tokens > 0) check_workspace(context, run.workspace_bytes());
  run.for_each_chunk(x, [&](std::int64_t first, const TensorView& chunk) {
    run.forward(chunk, element_at(y, first * hidden_size()));
  });
}

void MoeBlock::route(const TensorView& x, const Routes& routes, const Context& context,
                     const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  const Slots all = slots_of(routes, state_->rule.top_k, "x", x);
  const State::Run run(*state_, tokens, x.dtype, context, options);
  if (tokens > 0) check_workspace(context, run.workspace_bytes());
  run.for_each_chunk(x, [&](std::int64_t first, const TensorView& chunk) {
    run.route(chunk, {all.ids + first * all.pitch, all.scores + first * all.pitch, all.pitch});
  });
}

MoeBlock MoeBlock::relocated(const void* weights) const {
  return MoeBlock(std::make_shared<State>(*state_, weights));
}

std::int64_t MoeBlock::num_experts() const { return state_->routed_experts; }
std::int64_t MoeBlock::hidden_size() const { return state_->experts.spec().hidden(); }
RoutingRule MoeBlock::rule() const { return state_->rule; }
Device MoeBlock::device() const { return state_->experts.device(); }
std::size_t MoeBlock::weight_bytes() const { return state_->buffer.bytes; }

std::string to_string(const MoeBlock& block) {
  const MoeBlock::State& state = *block.state_;
  const RoutingRule& rule = state.rule;
  return fmt::format(
      "top {} of {} by {}{}{}, from {} of {} groups, times {}; {} shared{}; router {}; {}{}",
      rule.top_k, state.routed_experts, to_string(rule.scoring),
      state.buffer.floats != nullptr ? " with a bias" : "", rule.normalize ? ", normalized" : "",
      rule.top_groups, rule.groups, rule.scale, state.shared.count,
      state.shared.is_gated ? ", gated" : "", to_string(state.router().spec),
      state.experts.describe(), state.apart ? "; shared " + state.apart->describe() : "");
}

}  // namespace switchglu
