#pragma once

// A decoder-only transformer, made of parts. Each layer has a mixer and a feed-forward, which own
// their weights and enqueue their own operators. A forward pass ends at the logits.
//
//     residual += mixer(norm(residual));   residual += feed_forward(norm(residual))
//
// Each addition is fused into the norm that follows it.

#include <cstddef>
#include <span>
#include <variant>
#include <vector>

#include "nn/loader.h"
#include "nn/moe.h"
#include "ops/norm.h"

namespace switchglu::nn {

/// The tokens of one step, as arrays on the device.
struct Batch {
  int tokens = 0;
  int tile_count = 0;
  int decode_tokens = 0;  ///< sequences with one new token, ahead of any with more
  int logit_count = 0;
  int* ids = nullptr;
  RopeAppend::Token* positions = nullptr;
  QueryTile* tiles = nullptr;
  int* logit_rows = nullptr;  ///< the tokens whose logits are wanted
  /// The runner appends the penalized tokens, so that only one array has a varying length and no
  /// address changes under a CUDA graph.
  int* page_tables = nullptr;
};

/// Is told of a forward pass's stages as they are enqueued. What follows the last layer is the
/// head.
class Observer {
 public:
  enum class Stage : std::uint8_t { kMixer, kRouter, kExperts };

  virtual ~Observer() = default;
  virtual void begin(Stage stage, int layer) = 0;
  virtual void routed(int layer, const TopKOutput& routing, int tokens) = 0;
};

/// What all the parts of one forward pass share.
struct Forward {
  const Backend& backend;
  OpContext context;
  DType dtype;
  Batch batch;
  /// There is one cos/sin table for each of the spec's RoPEs.
  std::span<const RopeAppend::CosSin* const> cos_sin = {};
  Observer* observer = nullptr;

  void begin(Observer::Stage stage, int layer) const {
    if (observer != nullptr) observer->begin(stage, layer);
  }
};

class SelfAttention {
 public:
  SelfAttention(const AttentionSpec& spec, float epsilon, const StoredAttention& stored,
                const LoadOptions& options);

  /// Returns the size of its state for one page of tokens: their keys and values.
  [[nodiscard]] std::size_t page_bytes(DType dtype) const {
    return KvCache{spec_.heads, dtype}.page_bytes();
  }
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  /// `next` are the weights that will be read next, as a prefetch hint.
  void forward(const Forward& pass, void* state, const void* x, void* y,
               const PackedMatrix& next) const;

  [[nodiscard]] const PackedMatrix& first_weights() const { return buffer_.matrices.front(); }
  [[nodiscard]] std::size_t weight_bytes() const { return buffer_.bytes; }
  [[nodiscard]] std::size_t token_bytes() const;

 private:
  struct Workspace;

  AttentionSpec spec_;
  float epsilon_;
  PackedBuffer buffer_;  ///< `qkv_proj` and `o_proj`; then any `q_norm`, `k_norm` and sinks
};

/// A dense gated MLP. It runs the experts' kernels on one expert, without a router.
class Mlp {
 public:
  Mlp(const StoredGlu& stored, const LoadOptions& options);

  [[nodiscard]] const Experts& experts() const { return experts_; }
  [[nodiscard]] std::size_t weight_bytes() const { return buffer_.bytes; }
  [[nodiscard]] std::size_t token_bytes() const { return experts_.expert_bytes(); }

 private:
  PackedBuffer buffer_;
  Experts experts_;
};

struct DecoderLayer {
  std::shared_ptr<float> norms;  ///< the mixer's weights, and then the feed-forward's
  std::variant<SelfAttention> mixer;
  std::variant<Mlp, Moe> feed_forward;
};

/// A model's weights on its device. It is immutable: a pass's state belongs to its caller.
class Decoder {
 public:
  Decoder(const Checkpoint& checkpoint, const ModelOptions& options)
      : Decoder(checkpoint, Loader(checkpoint, options), options) {}

  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  [[nodiscard]] std::span<const DecoderLayer> layers() const { return layers_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::size_t weight_bytes() const;
  /// Returns the part of them that one token reads.
  [[nodiscard]] std::size_t token_bytes() const;
  /// Returns the size of all the layers' state for one page of tokens.
  [[nodiscard]] std::size_t page_bytes() const;

  /// Starts a pass. The caller still has to give it a workspace and the cos/sin tables.
  [[nodiscard]] Forward begin_pass(const Batch& batch, void* stream, const Options& options) const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  /// Returns each feed-forward's plan.
  [[nodiscard]] std::vector<Plan> plan(std::int64_t tokens, const Options& options) const;
  /// Prints those plans, as SWITCHGLU_TRACE asks.
  void trace(std::int64_t tokens, const Options& options) const;
  /// Enqueues the model. `state` has `pages` pages for each layer in turn.
  void forward(const Forward& pass, std::byte* state, int pages, float* logits) const;

 private:
  struct Workspace;
  Decoder(const Checkpoint& checkpoint, const Loader& loader, const ModelOptions& options);

  ModelSpec spec_;
  Device device_;
  DType dtype_;
  bool batch_invariant_;
  bool quantizes_activations_;
  /// It is unpacked, so that its rows can be looked up. A tied head is a second copy.
  Dequantize embedding_;
  std::vector<std::shared_ptr<std::byte>> embedding_memory_;
  std::size_t embedding_bytes_ = 0;
  std::vector<DecoderLayer> layers_;
  PackedBuffer head_;  ///< its floats are the final norm's weights, times the scale of the logits
};

/// Refuses `bytes` that the device does not have, for `what`.
void check_room(std::string_view what, std::size_t bytes, Device device);

}  // namespace switchglu::nn
