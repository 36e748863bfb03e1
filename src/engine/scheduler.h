#pragma once

// Continuous batching over a paged KV cache, with chunked prefill and preemption by recomputation.

#include <list>
#include <numeric>
#include <span>
#include <vector>

#include "engine/runner.h"

namespace switchglu::engine {

/// The free pages of a KV cache.
class PagePool {
 public:
  explicit PagePool(int pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  [[nodiscard]] std::size_t available() const { return free_.size(); }
  int take() {
    const int page = free_.back();
    free_.pop_back();
    return page;
  }
  /// Takes back all of `pages`.
  void release(std::vector<int>& pages) {
    free_.insert(free_.end(), pages.rbegin(), pages.rend());
    pages.clear();
  }

 private:
  std::vector<int> free_;  ///< the last is taken first, so that few are ever touched
};

struct Sequence {
  Batcher::Id id = 0;
  std::vector<int> ids;  ///< the prompt, and the new tokens so far
  int max_length = 0;
  SamplingState sampling;
  std::span<const int> eos_ids;
  bool is_cancelled = false;
  int cached = 0;  ///< of the ids
  std::vector<int> pages = {};

  [[nodiscard]] int length() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] std::size_t lacking_pages() const {
    return ceil_div(length(), kPageTokens) - pages.size();
  }
};

/// Decides which sequences run in each step. It knows nothing of the model, and has no lock.
class Scheduler {
 public:
  Scheduler(int pages, int max_running, int step_tokens)
      : pool_(pages), max_running_(max_running), step_tokens_(step_tokens) {}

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

  PagePool pool_;
  std::size_t max_running_;
  int step_tokens_;
  std::list<Sequence> waiting_, running_;  ///< the oldest first
  Batcher::Id next_id_ = 0;
};

}  // namespace switchglu::engine
