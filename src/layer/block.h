#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "backend/linear.h"
#include "layer/block_weights.h"
#include "layer/experts.h"
#include "layer/packing.h"

namespace switchglu {

/// A router and its experts, packed: all of a `MoeBlock`, or part of a model.
class Block {
 public:
  class Run;

  Block(const StoredBlock& stored, const LoadOptions& options);
  /// The same over a copy of its buffer.
  Block(const Block& model, const void* weights);

  [[nodiscard]] Plan plan(std::int64_t tokens, DType dtype, const Options& options) const;

  /// The block must outlive the result.
  [[nodiscard]] StoredBlock unpack() const;

  [[nodiscard]] const Experts& experts() const { return experts_; }
  [[nodiscard]] const RoutingRule& rule() const { return rule_; }
  [[nodiscard]] int routed_experts() const { return routed_experts_; }
  /// That a token has among `experts`.
  [[nodiscard]] int slots() const { return rule_.top_k + (apart_ ? 0 : shared_.count); }
  [[nodiscard]] std::size_t weight_bytes() const { return buffer_.bytes; }
  /// Those that one token reads.
  [[nodiscard]] std::size_t token_bytes() const;
  [[nodiscard]] std::string describe() const;

 private:
  Block(const StoredBlock& stored, const BlockWeights& weights, const LoadOptions& options);

  [[nodiscard]] std::span<const PackedMatrix> matrices() const { return buffer_.matrices; }
  [[nodiscard]] const PackedMatrix& router() const { return buffer_.matrices.front(); }

  PackedBuffer buffer_;
  Experts experts_;
  std::optional<Experts> apart_;
  RoutingRule rule_;
  int routed_experts_;
  SharedExperts shared_;
};

/// One call, a chunk of tokens at a time: each x is [tokens, hidden], with at most `chunk_tokens`.
/// The router's product and the experts take turns with what its own arrays leave of the workspace.
class Block::Run {
 public:
  /// With a null workspace it only finds the size.
  Run(const Block& block, std::int64_t tokens, DType dtype, const Context& context,
      const Options& options);

  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }
  [[nodiscard]] int chunk_tokens() const { return product_.tokens; }

  /// Only the routed experts, into the caller's `slots`.
  void route(const TensorView& x, const Slots& slots) const { select(x, slots, {}, {}); }

  /// The two halves of a forward pass. The first leaves the experts in the slots that it returns.
  const Slots& route(const TensorView& x) const;  // NOLINT(*-use-nodiscard)
  void apply(const TensorView& x, void* y) const;

 private:
  void select(const TensorView& x, const Slots& routed, const SharedExperts& shared,
              const Slots& shared_slots) const;
  void run(const Experts& experts, const TensorView& x, const Slots& slots, void* y) const;

  const Block& block_;
  const Backend& backend_;
  const Options& options_;
  Context rest_;
  Linear product_;
  Slots routed_, apart_;
  void* apart_y_;
  std::size_t workspace_bytes_;
};

}  // namespace switchglu
