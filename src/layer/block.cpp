#include "layer/block.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "backend/rows.h"
#include "core/arena.h"
#include "layer/backends.h"

namespace switchglu {
namespace {

/// The matrices are the router, the experts', and those of a shared expert that is not folded.
PackedBuffer pack_block(const BlockWeights& weights, std::span<const float> selection_bias,
                        const LoadOptions& options) {
  std::vector projections = projections_to_pack(weights.experts);
  projections.insert(projections.begin(), weights.router);
  if (weights.apart) {
    std::ranges::move(projections_to_pack(*weights.apart), std::back_inserter(projections));
  }
  return pack(projections, options, selection_bias, bank_maps(weights.experts));
}

}  // namespace

Block::Block(const StoredBlock& stored, const LoadOptions& options)
    : Block(stored, BlockWeights::of(stored), options) {}

Block::Block(const StoredBlock& stored, const BlockWeights& weights, const LoadOptions& options)
    : buffer_(pack_block(weights, stored.selection_bias, options)),
      experts_(matrices().subspan(1, 3 * weights.experts.banks.size()), buffer_.integers,
               weights.experts.activation, options),
      rule_(stored.rule),
      routed_experts_(static_cast<int>(stored.router.spec.rows)),
      shared_(weights.shared) {
  if (weights.apart)
    apart_.emplace(matrices().last(3), nullptr, weights.apart->activation, options);
}

Block::Block(const Block& model, const void* weights)
    : buffer_(model.buffer_.relocated(weights)),
      experts_(model.experts_.over(matrices().subspan(1, model.experts_.matrix_count()),
                                   buffer_.integers)),
      rule_(model.rule_),
      routed_experts_(model.routed_experts_),
      shared_(model.shared_) {
  if (model.apart_) apart_ = model.apart_->over(matrices().last(3), nullptr);
}

StoredBlock Block::unpack() const {
  const Device device = experts_.device();
  const BlockWeights weights{switchglu::unpack(router(), device), experts_.unpack(),
                             apart_ ? std::optional(apart_->unpack()) : std::nullopt, shared_};
  return weights.restore(rule_, download(backend_for(device), buffer_.floats,
                                         buffer_.floats != nullptr ? routed_experts_ : 0));
}

Plan Block::plan(std::int64_t tokens, DType dtype, const Options& options) const {
  Plan plan = experts_.plan(tokens, slots(), dtype, options);
  plan.workspace_bytes = Run(*this, tokens, dtype, {}, options).workspace_bytes();
  if (shared_.count > 0) {
    plan.reason += apart_ ? "; the shared expert is unlike the others, and runs after them"
                          : "; the shared expert runs among the others";
  }
  return plan;
}

std::size_t Block::token_bytes() const {
  return router().spec.expert_bytes() + slots() * experts_.expert_bytes() +
         (apart_ ? apart_->expert_bytes() : 0);
}

std::string Block::describe() const {
  return fmt::format(
      "top {} of {} by {}{}{}, from {} of {} groups, times {}; {} shared{}; router {}; {}{}",
      rule_.top_k, routed_experts_, to_string(rule_.scoring),
      buffer_.floats != nullptr ? " with a bias" : "", rule_.normalize ? ", normalized" : "",
      rule_.top_groups, rule_.groups, rule_.scale, shared_.count, shared_.is_gated ? ", gated" : "",
      to_string(router().spec), experts_.describe(),
      apart_ ? "; shared " + apart_->describe() : "");
}

Block::Run::Run(const Block& block, std::int64_t tokens, DType dtype, const Context& context,
                const Options& options)
    : block_(block),
      backend_(backend_for(block.experts_.device())),
      options_(options),
      rest_(context) {
  constexpr std::int64_t kMostBytes = 256 << 20;
  const std::int64_t logits = block.router().spec.rows;
  const std::int64_t apart_columns = block.apart_ ? block.experts_.hidden() : 0;
  const std::int64_t chunk =
      std::min({tokens, kMostBytes / 4 / (logits + apart_columns), std::int64_t{kMaxChunkPairs}});
  const std::size_t expert_bytes =
      std::max(block.experts_.workspace_bytes(chunk, block.slots(), dtype, options),
               block.apart_ ? block.apart_->workspace_bytes(chunk, 1, dtype, options) : 0);

  Arena arena(context.workspace);
  const auto take_slots = [&](int count) {
    return Slots{arena.take<std::int32_t>(chunk * count), arena.take<float>(chunk * count), count};
  };
  routed_ = take_slots(block.slots());
  apart_ = take_slots(block.apart_ ? 1 : 0);
  apart_y_ = arena.take<float>(chunk * apart_columns);
  product_ = {.weights = block.router(),
              .tokens = static_cast<int>(chunk),
              .dtype = dtype,
              .y = arena.take<float>(chunk * logits),
              .y_type = DType::kFloat32,
              .batch_invariant = true,
              .max_isa = options.max_isa,
              .workspace = arena.take<std::byte>(0),
              .stream = context.stream};
  rest_.workspace = product_.workspace;
  rest_.workspace_bytes = std::max(expert_bytes, backend_.workspace_bytes(product_));
  workspace_bytes_ = arena.used() + rest_.workspace_bytes;
}

const Slots& Block::Run::route(const TensorView& x) const {
  const int top_k = block_.rule_.top_k;
  const Slots folded{routed_.ids + top_k, routed_.scores + top_k, routed_.pitch};
  select(x, routed_, block_.shared_, block_.apart_ ? apart_ : folded);
  return routed_;
}

void Block::Run::apply(const TensorView& x, void* y) const {
  run(block_.experts_, x, routed_, y);
  if (!block_.apart_) return;
  run(*block_.apart_, x, apart_, apart_y_);
  backend_.run(
      Adding{x.shape.elements(), {y, x.dtype}, {apart_y_, x.dtype}, {y, x.dtype}, rest_.stream});
}

void Block::Run::select(const TensorView& x, const Slots& routed, const SharedExperts& shared,
                        const Slots& shared_slots) const {
  Linear product = product_;
  product.tokens = static_cast<int>(x.shape[0]);
  product.x = x.data;
  backend_.run(product);
  backend_.run(Selection{.rule = block_.rule_,
                         .tokens = product.tokens,
                         .experts = block_.routed_experts_,
                         .logits = product.y,
                         .pitch = static_cast<int>(product.weights.spec.rows),
                         .bias = block_.buffer_.floats,
                         .routed = routed,
                         .shared = shared,
                         .shared_slots = shared_slots,
                         .stream = rest_.stream});
}

void Block::Run::run(const Experts& experts, const TensorView& x, const Slots& slots,
                     void* y) const {
  const Shape pairs{x.shape[0], slots.pitch};
  experts.forward({x,
                   {slots.ids, DType::kInt32, pairs, x.device},
                   TensorView{slots.scores, DType::kFloat32, pairs, x.device},
                   {y, x.dtype, x.shape, x.device}},
                  rest_, options_);
}

}  // namespace switchglu
