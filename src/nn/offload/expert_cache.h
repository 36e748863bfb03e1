#pragma once

// Runs layers whose experts are in host memory, with some of them cached on the device. A call
// takes one of two ways, as `choose_miss_path` says:
//
//     a few tokens    PlaceExperts, FetchExperts into the cache, its experts, AddHostResults
//     many tokens     ListExperts, FetchExperts into the workspace, the layer as if resident
//
// The second way has the bits of a resident layer, so batch invariance always takes it. While a
// model seldom misses, its layers may also `join` a chain.

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "nn/offload/cost_model.h"
#include "nn/offload/host_channel.h"
#include "nn/offload/prefetcher.h"
#include "ops/gemv_chain.h"
#include "switchglu/plan.h"

namespace switchglu::nn {

/// Its calls must be in one stream's order. The layers are of one hidden size, and must outlive it.
class ExpertCache {
 public:
  using Layers = std::span<const HostExperts* const>;

  /// Returns the plan of the layer as if it were resident, with the workspace for either way.
  static CallPlan plan(const HostExperts& experts, const CallShape& shape,
                       const OpContext& context);
  /// Returns the device memory that it takes beside the slots.
  static std::size_t fixed_bytes(Layers layers, bool prefetches);
  static std::vector<LayerSize> sizes_of(Layers layers);

  /// Each layer starts with its first experts in its `slots`.
  ExpertCache(Layers layers, std::span<const int> slots, bool prefetches, const Options& options);

  /// A model calls this ahead of each pass, once the pass before the last has finished. Only the
  /// counts from before that one decide whether the layers `may_join`, so timing has no part in it.
  void begin_pass(Stream& stream);
  [[nodiscard]] bool may_join() const { return watch_.seldom_misses(); }
  /// Makes a layer's slots the experts of a chain, and returns whether they can be.
  bool join(GemvChain& chain, const HostExperts& experts, const OpContext& context) const;

  /// If a step of all the layers in turn would gain by prefetching, this starts it. A CUDA graph
  /// cannot hold such a step.
  void prefetch(std::int64_t tokens, int top_k, Stream& stream);
  /// Enqueues the device's part of a call of at least one token, and returns whether the CPU may
  /// have a part too. `add_host_results` must then follow, before any other call.
  [[nodiscard]] bool forward(const HostExperts& experts, ExpertCall call, std::int64_t tokens,
                             const CallPlan& plan, const OpContext& context);
  void add_host_results(const ExpertCall& call, int tokens, const OpContext& context) const;
  /// Forgets a step that has ended early.
  void end_step() { staged_ = nullptr; }

  [[nodiscard]] MissPath path_for(const HostExperts& experts, std::int64_t tokens, int top_k) const;
  [[nodiscard]] HostChannel& channel() { return channel_; }
  /// It waits for the calls' `stream`, or without one for the whole device.
  [[nodiscard]] ExpertCacheUsage usage(Stream* stream = nullptr) const;
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Layer {
    const HostExperts* experts;
    ExpertCacheState state = {};
    std::byte* slots = nullptr;
    std::vector<std::int32_t> seen_slots = {};  ///< `slot_of_expert` at the start of prefetching
  };
  struct Workspace;

  void fill(const Layer& layer) const;
  void place(const Layer& layer, const ExpertCall& call, bool hands_off,
             const Workspace& workspace);
  void assemble(std::size_t index, const Routing& routing, const Workspace& workspace);
  [[nodiscard]] Prefetcher::Source source_of(std::size_t index) const;

  Device device_;
  const Backend& backend_;
  MissCosts costs_;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> memory_;
  std::shared_ptr<CacheCounts> counts_;
  std::vector<Layer> layers_;
  HitRateWatch watch_;
  std::shared_ptr<void> seen_counts_;  ///< on the host, from the starts of the last two passes
  int passes_ = 0;                     ///< modulo 2
  std::optional<Prefetcher> prefetcher_;
  const HostExperts* staged_ = nullptr;  ///< the layer that the prefetcher has started on
  HostChannel channel_;                  ///< last, since it waits for the device before it goes
};

}  // namespace switchglu::nn
