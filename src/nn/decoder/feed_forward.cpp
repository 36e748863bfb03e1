#include "nn/decoder/feed_forward.h"

#include <algorithm>

#include "ops/rearrange.h"

namespace switchglu::nn {

FeedForward::FeedForward(const StoredFeedForward& stored, Device device, bool offloads) {
  if (stored.mlp) {
    mlp_buffer_ = pack(Experts::contents_of(*stored.mlp), {.device = device});
    mlp_.emplace(mlp_buffer_.matrices, nullptr, stored.mlp->activation, device);
  }
  if (!stored.moe) return;
  // llama.cpp's converter widens every router to float32, which takes twice as long to multiply.
  StoredBlock block = *stored.moe;
  block.router = narrowed(block.router);
  if (block.shared_gate) block.shared_gate = narrowed(*block.shared_gate);
  moe_.emplace(block, LoadOptions{.device = device}, offloads);
}

std::pair<Plan, CallShape> FeedForward::explain(const Forward& pass, std::int64_t tokens) const {
  const Options& options = pass.context.options;
  CallShape shape{tokens, 1, pass.dtype};
  Plan words{};
  if (mlp_) words = mlp_->explain(mlp_->plan(shape, pass.context), tokens, options);
  if (moe_) {
    const std::size_t mlp_bytes = words.workspace_bytes;
    const Moe::Plan plan = moe_->plan(tokens, pass.dtype, pass.context);
    words = moe_->explain(plan, tokens, options);
    words.workspace_bytes = std::max(words.workspace_bytes, mlp_bytes);
    shape.top_k = plan.shape.top_k;
  }
  return {words, shape};
}

bool FeedForward::defers_norms(const Forward& pass) const {
  return moe_ && !mlp_ &&
         moe_->defers_norms(moe_->plan(pass.batch.tokens, pass.dtype, pass.context));
}

bool FeedForward::join(GemvChain& chain, const Forward& pass) const {
  return moe_ && !mlp_ &&
         moe_->join(chain, moe_->plan(pass.batch.tokens, pass.dtype, pass.context), pass.context,
                    pass.expert_cache);
}

/// A step is within one of the MoE's chunks.
void FeedForward::forward(const Forward& pass, int layer, const Residual& residual) const {
  const int tokens = pass.batch.tokens;
  if (moe_) {
    const bool is_beside = mlp_.has_value();
    const Moe::Plan plan = moe_->plan(tokens, pass.dtype, pass.context);
    const TopKOutput routing = moe_->route(is_beside ? residual.router_x : residual.x, tokens, plan,
                                           pass.context, residual.norms.input);
    if (pass.observer != nullptr) pass.observer->routed(layer, routing, tokens);
    pass.begin(Observer::Stage::kExperts, layer);
    moe_->apply(is_beside ? residual.experts_x : residual.x, tokens,
                is_beside ? residual.experts_y : residual.y, plan, pass.context, residual.norms,
                pass.expert_cache);
  } else {
    pass.begin(Observer::Stage::kExperts, layer);
  }
  if (mlp_) {
    mlp_->forward({.dtype = pass.dtype, .routing = {.top_k = 1}, .x = residual.x, .y = residual.y},
                  tokens, mlp_->plan({tokens, 1, pass.dtype}, pass.context), pass.context);
  }
}

std::size_t FeedForward::weight_bytes() const {
  return mlp_buffer_.bytes + (moe_ ? moe_->weight_bytes() : 0);
}

std::size_t FeedForward::token_bytes() const {
  return (mlp_ ? mlp_->expert_bytes() : 0) + (moe_ ? moe_->token_bytes() : 0);
}

}  // namespace switchglu::nn
