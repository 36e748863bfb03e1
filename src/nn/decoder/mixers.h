#pragma once

// The token mixers. Each is a *core* between an input and an output projection, which the decoder
// runs. It takes its state from an arena over the cache, which without a buffer only counts.

#include "nn/decoder/loader.h"
#include "nn/decoder/part_weights.h"

namespace switchglu::nn {

/// A mixer's projections, and their arrays in a pass's workspace.
struct Projections {
  enum Index : std::uint8_t { kInput, kOutput };

  Projections(const PartWeights& weights, const Forward& pass)
      : input(weights.linear(kInput)),
        output(weights.linear(kOutput)),
        arena(pass.context.workspace),
        projected(pass.take_rows(arena, input.outputs())),
        mixed(pass.take_rows(arena, output.first().spec.columns)) {}

  /// Returns the input projection's outputs from number `first` on.
  [[nodiscard]] Strided columns(const Forward& pass, int first) const {
    return input.columns(pass, projected, first);
  }

  Linear input, output;
  Arena arena;
  void* projected;  ///< the core's input
  void* mixed;      ///< its result
};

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
  void mix(const Forward& pass, const State& state) const;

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
  void mix(const Forward& pass, const State& state) const;

  [[nodiscard]] const PartWeights& weights() const { return weights_; }

 private:
  DeltaNetSpec spec_;
  float epsilon_;
  PartWeights weights_;
};

}  // namespace switchglu::nn
