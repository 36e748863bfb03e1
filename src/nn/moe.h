#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/import_block.h"
#include "nn/experts.h"
#include "nn/offload/expert_cache.h"
#include "ops/top_k.h"

namespace switchglu::nn {

/// A router over packed weights that somebody else owns: a GEMM in float32, and then top-k.
struct Router {
  PackedMatrix weights;  ///< a row for each expert, and one more for the shared expert's gate
  const float* selection_bias = nullptr;
  RoutingRule rule;
  SharedExperts shared;
  const float* expert_scales = nullptr;

  [[nodiscard]] int experts() const {
    return static_cast<int>(weights.spec.rows) - (shared.is_gated ? 1 : 0);
  }
  [[nodiscard]] std::size_t workspace_bytes(const Backend& backend, int tokens, DType dtype) const;
  /// Returns the selection, without its tokens, logits and outputs.
  [[nodiscard]] TopK top_k() const {
    return {.rule = rule,
            .experts = experts(),
            .stride = static_cast<int>(weights.spec.rows),
            .bias = selection_bias,
            .shared = shared,
            .expert_scales = expert_scales};
  }
  /// Without `shared_output` it leaves the shared experts out.
  void forward(const Backend& backend, const void* x, int tokens, DType dtype,
               const TopKOutput& routed, const TopKOutput& shared_output, const OpContext& context,
               const DeferredNorm& norm = {}) const;
};

/// A router, its experts and any shared expert: all of a `MoeBlock`, or a model's feed-forward.
///
/// An expert is the sum of its slices along the intermediate size. So where it can, a shared expert
/// is *fused* into the others: its slices become experts that every token goes to, and it costs no
/// launch. That needs the experts' formats, a multiple of their intermediate size, and neither
/// learned biases nor act-order. Any other shared expert is *separate*, and runs after them.
///
/// The routed experts may be in host memory. A shared expert is then separate, and runs while the
/// CPU computes its part.
class Moe {
 public:
  /// How a call runs, a chunk of tokens at a time.
  struct Plan {
    CallShape shape;  ///< of the experts' part of a chunk
    CallPlan experts, separate_shared;
    std::size_t workspace_bytes;
  };

  Moe(const StoredBlock& stored, const LoadOptions& options, bool offloads = false);
  /// Makes the same over a copy of its buffer.
  Moe(const Moe& other, const void* weights);

  [[nodiscard]] Plan plan(std::int64_t tokens, DType dtype, const OpContext& context) const;
  [[nodiscard]] switchglu::Plan explain(const Plan& plan, std::int64_t tokens,
                                        const Options& options) const;

  [[nodiscard]] bool defers_norms(const Plan& plan) const {
    return plan.experts.defers_norms && !separate_shared_;
  }

  /// Makes this the middle of a chain, and returns whether it can be.
  bool join(GemvChain& chain, const Plan& plan, const OpContext& context,
            const ExpertCache* cache) const;

  // Each of these takes one chunk.
  /// Writes only the routed experts, into the caller's arrays.
  void route(const void* x, int tokens, const TopKOutput& output, const Plan& plan,
             const OpContext& context) const;
  /// The first half of a forward pass leaves the routing in the workspace, and says where.
  // NOLINTNEXTLINE(*-use-nodiscard)
  TopKOutput route(const void* x, int tokens, const Plan& plan, const OpContext& context,
                   const DeferredNorm& norm = {}) const;
  /// Experts in host memory need a `cache` that has them.
  void apply(const void* x, int tokens, void* y, const Plan& plan, const OpContext& context,
             const DeferredNorms& norms = {}, ExpertCache* cache = nullptr) const;

  /// The module must outlive the result.
  [[nodiscard]] StoredBlock unpack() const;

  [[nodiscard]] const Router& router() const { return router_; }
  [[nodiscard]] const Experts& experts() const { return experts_; }
  /// Returns null unless the experts are in host memory.
  [[nodiscard]] const HostExperts* host_experts() const { return host_experts_.get(); }
  [[nodiscard]] const PackedBuffer& buffer() const { return buffer_; }
  [[nodiscard]] std::size_t weight_bytes() const { return buffer_.bytes; }
  /// Returns the part of them that one token reads.
  [[nodiscard]] std::size_t token_bytes() const;
  void append_to(Descriptor& descriptor) const;
  [[nodiscard]] std::string describe() const;

 private:
  struct Arranged;
  struct Workspace;
  Moe(const Arranged& weights, const LoadOptions& options);

  /// Returns how many of `experts_` each token goes to.
  [[nodiscard]] int top_k() const {
    return router_.rule.top_k + (separate_shared_ ? 0 : router_.shared.count);
  }

  PackedBuffer buffer_;  ///< the router, resident experts, and any separate shared expert
  Router router_;
  std::shared_ptr<const HostExperts> host_experts_;
  Experts experts_;
  std::optional<Experts> separate_shared_;
};

}  // namespace switchglu::nn
