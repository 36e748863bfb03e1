#pragma once

#include "nn/decoder/loader.h"
#include "nn/decoder/part_weights.h"

namespace switchglu::nn {

/// Adds the embeddings of a token's n-grams to the streams, ahead of a layer's first connection.
class NgramLayer {
 public:
  NgramLayer(const NgramSpec& spec, const LayerTensors& tensors, Device device);

  /// Takes its convolution's history.
  void* take_state(const Forward& pass, CacheArena& cache) const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  /// It adds any result that is due too. `embeddings` are the table's rows for the tokens.
  void forward(const Forward& pass, void* history, const Residual& residual,
               const void* embeddings) const;

  [[nodiscard]] const NgramTable& table() const { return table_; }
  [[nodiscard]] int table_columns() const { return spec_.columns; }
  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  struct Workspace;

  NgramSpec spec_;
  int streams_, columns_;
  float epsilon_;
  NgramTable table_;
  PartWeights weights_;
};

}  // namespace switchglu::nn
