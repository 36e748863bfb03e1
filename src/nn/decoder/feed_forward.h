#pragma once

#include <optional>
#include <utility>

#include "nn/decoder/forward.h"
#include "nn/decoder/loader.h"
#include "nn/moe.h"

namespace switchglu::nn {

/// A layer's dense MLP, its MoE, or both side by side. The MLP runs the experts' kernels on one
/// expert, without a router.
class FeedForward {
 public:
  FeedForward(const StoredFeedForward& stored, Device device, bool offloads);

  /// Returns the plan of the MoE, or else of the MLP, with the workspace that both need.
  [[nodiscard]] std::pair<Plan, CallShape> explain(const Forward& pass, std::int64_t tokens) const;
  /// Returns whether the pass's GEMMs can take over the norms before and after this.
  [[nodiscard]] bool defers_norms(const Forward& pass) const;
  /// Makes this the middle of a chain, and returns whether it can be.
  bool join(GemvChain& chain, const Forward& pass) const;
  void forward(const Forward& pass, int layer, const Residual& residual) const;

  [[nodiscard]] const std::optional<Moe>& moe() const { return moe_; }
  [[nodiscard]] std::size_t weight_bytes() const;
  /// Returns the part of them that one token reads.
  [[nodiscard]] std::size_t token_bytes() const;

 private:
  PackedBuffer mlp_buffer_;
  std::optional<Experts> mlp_;
  std::optional<Moe> moe_;
};

}  // namespace switchglu::nn
