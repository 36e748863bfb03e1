#pragma once

// What lies between two parts of a model. A *connection* adds the last part's result to the
// residual, and makes the next part's input of it. Layer L has connection 2L before its mixer and
// 2L + 1 before its feed-forward, and one more leads to the head.
//
// `forward` writes the pass's number of tokens, from the residual's `rows` if those are given.

#include <variant>

#include "nn/decoder/loader.h"
#include "nn/decoder/part_weights.h"
#include "ops/gemv_chain.h"
#include "ops/hyper_connection.h"

namespace switchglu::nn {

/// x = norm(residual)
class PreNorm {
 public:
  PreNorm(const Loader& loader, int number, Device device);

  [[nodiscard]] static std::size_t workspace_bytes(const Forward& /*pass*/) { return 0; }
  void forward(const Forward& pass, const Residual& residual, const int* rows) const;
  /// Returns the same as work for the GEMMs on both sides, or nothing if they cannot do it.
  [[nodiscard]] DeferredNorm deferred(const Residual& residual) const;
  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  int columns_;
  float epsilon_, result_scale_;
  PartWeights weights_;
};

/// Gemma's. See `SandwichNorm`.
class Sandwich {
 public:
  Sandwich(const Loader& loader, int number, Device device);

  [[nodiscard]] static std::size_t workspace_bytes(const Forward& /*pass*/) { return 0; }
  void forward(const Forward& pass, const Residual& residual, const int* rows) const;
  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  int columns_;
  float epsilon_, layer_scalar_;
  PartWeights weights_;
};

/// Returns the operator that adds any result that is due to the streams, and normalizes them.
InjectAndNorm inject_and_norm(const Forward& pass, const Streams& streams, const Residual& residual,
                              const float* weights, float epsilon, void* normed);

/// Qwen4's. See ops/hyper_connection.h.
class HyperConnection {
 public:
  HyperConnection(const Loader& loader, int number, Device device);

  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  void forward(const Forward& pass, const Residual& residual, const int* rows) const;
  /// Gives a chain the two projections, and returns the norm before them, or none if no chain can
  /// take this connection.
  [[nodiscard]] DeferredNorm join(ChainStreams::LowRank& low_rank, const Residual& residual) const;
  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  struct Workspace;

  int streams_, columns_, rank_;
  float epsilon_;
  PartWeights weights_;
};

using Connection = std::variant<PreNorm, Sandwich, HyperConnection>;

Connection make_connection(const Loader& loader, int number, Device device);

}  // namespace switchglu::nn
