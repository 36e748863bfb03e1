#pragma once

// A decoder-only transformer, made of parts that own their weights and enqueue their own operators.
// A forward pass ends at the logits.
//
//     embedding -> { connection -> mixer -> connection -> feed-forward } -> connection -> head
//
// A connection adds the last part's result to the residual, in the operator that normalizes it for
// the next.
//
// A model's multi-token prediction (MTP) head is a decoder too, of one layer. It shares the model's
// embedding and LM head, and its input also has the hidden states that the last pass has left.

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "nn/decoder/connections.h"
#include "nn/decoder/feed_forward.h"
#include "nn/decoder/mixers.h"
#include "nn/decoder/mtp_input.h"
#include "nn/decoder/ngram_layer.h"
#include "ops/gemv_chain.h"
#include "ops/norm.h"

namespace switchglu::nn {

struct DecoderLayer {
  std::optional<NgramLayer> ngrams;
  std::variant<SelfAttention, DeltaNet> mixer;
  FeedForward feed_forward;

  [[nodiscard]] const PartWeights& mixer_weights() const {
    return std::visit([](const auto& each) -> auto& { return each.weights(); }, mixer);
  }
};

/// A model's weights on its device. It is immutable: a pass's state belongs to its caller.
class Decoder {
 public:
  /// If it `offloads`, the routed experts go to host memory.
  Decoder(const Loader& loader, const ModelOptions& options, bool offloads);
  /// Loads the MTP head of a model, from `Loader::mtp_head`.
  Decoder(const Loader& loader, const Decoder& model);

  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  [[nodiscard]] std::span<const DecoderLayer> layers() const { return layers_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] bool is_mtp_head() const { return mtp_input_.has_value(); }
  /// Returns the layers' experts that are in host memory, in their order.
  [[nodiscard]] std::span<const HostExperts* const> host_experts() const { return host_experts_; }
  /// Returns the most experts that a layer routes a token to.
  [[nodiscard]] int top_k() const;
  /// It leaves out those, and any n-gram table, which stays in its file.
  [[nodiscard]] std::size_t weight_bytes() const;
  /// Returns the part of them that one token reads.
  [[nodiscard]] std::size_t token_bytes() const { return token_bytes_; }
  /// Returns the size of all the layers' state.
  [[nodiscard]] std::size_t cache_bytes(const CacheShape& shape) const {
    return lay_out_cache(nullptr, shape, nullptr);
  }
  /// Does the same, and lists where that state lies in `buffer`.
  std::size_t lay_out_cache(void* buffer, const CacheShape& shape,
                            std::vector<StateArray>* arrays) const;

  /// Returns the size of one token's part of `Batch::ngrams`.
  [[nodiscard]] std::size_t ngram_bytes() const;
  /// Fills a segment's part of that array in a batch on the host. `ids` are all of its sequence's
  /// so far.
  void look_up_ngrams(const Batch& batch, const Segment& segment, std::span<const int> ids) const;

  /// Starts a pass. The caller still has to give it a workspace and the RoPEs' tables.
  [[nodiscard]] Forward begin_pass(const Batch& batch, const CacheShape& cache, void* stream,
                                   const Options& options) const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;
  /// Returns each feed-forward's plan.
  [[nodiscard]] std::vector<Plan> plan(std::int64_t tokens, const Options& options) const;
  /// Prints those plans, as SWITCHGLU_TRACE asks.
  void trace(std::int64_t tokens, const Options& options, ExpertCache* cache) const;
  /// Enqueues the model. `cache` has the pass's shape.
  void forward(const Forward& pass, void* cache, float* logits) const;

 private:
  struct Workspace;

  void load_embedding_and_head(const Loader& loader);
  void load_layers(const Loader& loader, bool offloads,
                   const decltype(ModelOptions::progress)& progress);
  /// Returns a connection if the parts around it could take it over, and otherwise null.
  [[nodiscard]] const Connection* fusable(int number) const;
  /// Runs a connection, unless the last part has begun it as a `DeferredNorm`.
  void connect(const Forward& pass, int number, Residual& residual,
               const int* rows = nullptr) const;
  /// Returns a layer from its mixer's output projection on as a chain, if the device runs that.
  [[nodiscard]] std::optional<GemvChain> chain_of(const Forward& pass, int index,
                                                  const Residual& residual) const;
  [[nodiscard]] std::pair<Plan, CallShape> explain(int index, std::int64_t tokens,
                                                   const Options& options,
                                                   ExpertCache* cache = nullptr) const;
  void forward_layer(const Forward& pass, int index, CacheArena& states, Residual& residual) const;
  /// Runs the last connection, and returns the head's input.
  const void* finish_residual(const Forward& pass, Residual& residual) const;
  /// Returns a connection as work for the GEMMs on both sides, or nothing if it cannot be.
  [[nodiscard]] DeferredNorm as_deferred(int number, const Residual& residual) const;
  /// Does the same only where those GEMMs take it in launches of their own.
  [[nodiscard]] DeferredNorm deferred_norm(const Forward& pass, int number,
                                           const Residual& residual) const;
  /// Calls `visit(part)` for each part that has `PartWeights`.
  template <class Visit>
  void for_each_part(const Visit& visit) const;

  ModelSpec spec_;
  Device device_;
  DType dtype_;
  bool batch_invariant_;
  bool quantizes_activations_;
  /// It is unpacked, so that its rows can be looked up. A tied head is a second copy.
  Dequantize embedding_;
  std::vector<std::shared_ptr<std::byte>> embedding_memory_;
  std::size_t embedding_bytes_ = 0;
  std::optional<MtpInput> mtp_input_;
  std::vector<DecoderLayer> layers_;
  std::vector<const HostExperts*> host_experts_;
  std::vector<Connection> connections_;
  PackedBuffer lm_head_;
  std::size_t token_bytes_ = 0;
};

}  // namespace switchglu::nn
