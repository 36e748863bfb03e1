#include "switchglu/moe_block.h"

#include <algorithm>
#include <utility>

#include "checkpoint/export.h"
#include "core/refuse.h"
#include "layer/block.h"
#include "layer/operands.h"
#include "layer/route.h"

namespace switchglu {

struct MoeBlock::State : Block {
  using Block::Block;
};

namespace {

/// Calls `visit(first token, those tokens' x)` for each chunk.
template <class Visit>
void for_each_chunk(const Block::Run& run, const TensorView& x, const Visit& visit) {
  const std::int64_t hidden = x.shape[-1];
  const std::int64_t tokens = x.shape.elements() / hidden;
  for (std::int64_t first = 0; first < tokens; first += run.chunk_tokens()) {
    const std::int64_t count = std::min<std::int64_t>(run.chunk_tokens(), tokens - first);
    visit(first, TensorView{element_at(x, first * hidden), x.dtype, {count, hidden}, x.device});
  }
}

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
  return MoeBlock(checkpoint.read_consistently([&] {
    return std::make_shared<State>(import_block(checkpoint, prefix, rule, options), options);
  }));
}

MoeBlock MoeBlock::from_weights(const Weights& weights, std::string_view prefix,
                                const RoutingRule& rule, const LoadOptions& options) {
  return MoeBlock(std::make_shared<State>(import_block(weights, prefix, rule, options), options));
}

Plan MoeBlock::plan(std::int64_t tokens, DType dtype, const Options& options) const {
  return state_->plan(tokens, dtype, options);
}

void MoeBlock::forward(const TensorView& x, const MutableTensorView& y, const Context& context,
                       const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  check_like("y", y.dtype, "x", x.dtype);
  const Operands operands{"y", y, "the block", device()};
  operands.check_input("x", x);
  operands.check_result(x.shape);
  const Block::Run run(*state_, tokens, x.dtype, context, options);
  if (tokens > 0) check_workspace(context, run.workspace_bytes());
  for_each_chunk(run, x, [&](std::int64_t first, const TensorView& chunk) {
    run.route(chunk);
    run.apply(chunk, element_at(y, first * hidden_size()));
  });
}

void MoeBlock::route(const TensorView& x, const Routes& routes, const Context& context,
                     const Options& options) const {
  const std::int64_t tokens = tokens_of(*this, x);
  const Slots all = slots_of(routes, rule().top_k, "x", x);
  const Block::Run run(*state_, tokens, x.dtype, context, options);
  if (tokens > 0) check_workspace(context, run.workspace_bytes());
  for_each_chunk(run, x, [&](std::int64_t first, const TensorView& chunk) {
    run.route(chunk, {all.ids + first * all.pitch, all.scores + first * all.pitch, all.pitch});
  });
}

MoeBlock MoeBlock::relocated(const void* weights) const {
  return MoeBlock(std::make_shared<State>(*state_, weights));
}

OwnedWeights MoeBlock::unpack() const { return export_block(state_->unpack()); }

std::int64_t MoeBlock::num_experts() const { return state_->routed_experts(); }
std::int64_t MoeBlock::hidden_size() const { return state_->experts().hidden(); }
Activation MoeBlock::activation() const { return state_->experts().activation(); }
RoutingRule MoeBlock::rule() const { return state_->rule(); }
Device MoeBlock::device() const { return state_->experts().device(); }
std::size_t MoeBlock::weight_bytes() const { return state_->weight_bytes(); }

std::string to_string(const MoeBlock& block) { return block.state_->describe(); }

}  // namespace switchglu
