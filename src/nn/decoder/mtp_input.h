#pragma once

#include "nn/decoder/loader.h"
#include "nn/decoder/part_weights.h"
#include "ops/norm.h"

namespace switchglu::nn {

/// The start of an MTP head. It joins each token's embedding to the hidden state that predicted the
/// token. In each of the residual's streams,
///
///     residual = embedding_proj(norm(embedding)) + hidden_proj(norm(hidden))
class MtpInput {
 public:
  MtpInput(const LayerTensors& tensors, Device device);

  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  /// It reads the pass's hidden states before it writes the residual, which may take their place.
  void forward(const Forward& pass, Embedding embedding) const;
  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  struct Workspace;

  /// Returns a GEMM that has a row for each stream of each token.
  [[nodiscard]] Gemm gemm(const Forward& pass, int projection, const void* x, float* y) const;

  int streams_, columns_;
  float epsilon_;
  PartWeights weights_;
};

}  // namespace switchglu::nn
