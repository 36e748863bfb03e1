#pragma once

// Continuous batching over a paged KV cache, with chunked prefill and preemption by recomputation.

#include <list>
#include <span>
#include <vector>

#include "engine/runner.h"

namespace switchglu::engine {

struct Sequence {
  Batcher::Id id = 0;
  std::vector<int> ids;  ///< the prompt, and the new tokens so far
  int max_length = 0;
  SamplingState sampling;
  std::span<const int> eos_ids;
  bool is_cancelled = false;
  int cached = 0;  ///< of the ids
  Allocation allocation = {};

  [[nodiscard]] int length() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] int lacking_pages() const { return allocation.lacking_pages(length()); }
};

/// Decides which sequences run in each step. It knows nothing of the model, and has no lock.
class Scheduler {
 public:
  Scheduler(const nn::CacheShape& cache, int window, int step_tokens)
      : cache_(cache, window), max_running_(cache.slots), step_tokens_(step_tokens) {}

  Batcher::Id submit(Sequence sequence);
  /// A running sequence is only marked, since a step may be reading it.
  void cancel(Batcher::Id id);
  /// Returns a chunk for each of the first running sequences. Prompts end in the order of their
  /// coming, so those that decode lead.
  std::vector<Chunk> schedule();
  /// Appends the `tokens` that were sampled for those chunks, and retires what has finished.
  std::vector<Batcher::Output> advance(std::span<const Chunk> chunks, std::span<const int> tokens);

  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const;

 private:
  using Position = std::list<Sequence>::iterator;

  [[nodiscard]] bool can_admit() const;
  bool give_pages(Position sequence);
  Position retire(Position sequence);

  CacheAllocator cache_;
  std::size_t max_running_;
  int step_tokens_;
  std::list<Sequence> waiting_, running_;  ///< the oldest first
  Batcher::Id next_id_ = 0;
};

}  // namespace switchglu::engine
