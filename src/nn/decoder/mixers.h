#pragma once

// The token mixers. Each takes its state from an arena over the cache, which without a buffer only
// counts, and is told the weights that will be read after its own, as a prefetch hint.

#include "nn/decoder/loader.h"
#include "nn/decoder/part_weights.h"

namespace switchglu::nn {

/// Attention over a paged KV cache, with any window, output gate or indexer.
class SelfAttention {
 public:
  struct State {
    void* pages;
    void* index_keys;
    void* partial_means;  ///< of those keys, or null
  };

  SelfAttention(const AttentionSpec& spec, const LayerTensors& tensors, Device device);

  State take_state(const Forward& pass, CacheArena& cache) const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  void forward(const Forward& pass, const State& state, const Residual& residual,
               const PackedMatrix* next) const;

  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  struct Workspace;

  [[nodiscard]] SelectKeys select_keys(const Forward& pass, const Workspace& workspace,
                                       void* keys) const;

  AttentionSpec spec_;
  float epsilon_;
  PartWeights weights_;
};

/// A gated delta-net: linear attention, whose state does not grow with the sequence.
class DeltaNet {
 public:
  struct State {
    float* recurrent;
    void* history;  ///< of the convolution
  };

  DeltaNet(const DeltaNetSpec& spec, const LayerTensors& tensors, Device device);

  State take_state(const Forward& pass, CacheArena& cache) const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  void forward(const Forward& pass, const State& state, const Residual& residual,
               const PackedMatrix* next) const;

  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  struct Workspace;

  DeltaNetSpec spec_;
  float epsilon_;
  PartWeights weights_;
};

}  // namespace switchglu::nn
