#pragma once

// Who has which part of the cache. A running sequence has a slot for its recurrent state, and pages
// for all of its tokens. The layers with a sliding window have a smaller pool of their own, of
// which it keeps only the pages that its next token will see.
//
// Pages of the first pool can have several holders. Only one of them ever writes to a page, and
// only past what the others read.

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "nn/decoder/forward.h"

namespace switchglu::engine {

/// What a model runner has room for.
struct Capacity {
  int pages = 0;
  int sequences = 1;
  bool caches_prefixes = false;
  int snapshots = 0;            ///< see prefix_cache.h
  int scored_tokens = 0;        ///< of prompts, whose logits one step can give
  int drafts = 0;               ///< of one sequence in a step
  bool runs_mtp_head = false;   ///< if the model has one
  bool caches_experts = false;  ///< of those in host memory, in all the memory that is left
};

/// Returns whether a model keeps anything in slots: a delta-net's state, or a convolution's inputs.
bool has_recurrent_state(const ModelSpec& model);

/// Returns the most drafted tokens of all the sequences in a step.
int step_drafts(const ModelSpec& model, const Capacity& capacity);

/// Returns whether a model has state that cannot be cut back to an earlier position: a recurrent
/// one, the mean of a group's index keys, or a window that has slid on.
bool needs_snapshots(const ModelSpec& model);

/// Returns the shape for steps of at most `step_tokens`. The windows' pool and the slots are enough
/// never to run out first.
nn::CacheShape cache_shape(const ModelSpec& model, const Capacity& capacity, int step_tokens);

/// One sequence's part of the cache.
struct Allocation {
  static constexpr int kNoSlot = -1;

  int slot = kNoSlot;
  std::vector<int> pages = {};
  /// It is indexed like `pages`, but the first `dropped` are no longer the sequence's.
  std::vector<int> window_pages = {};
  int dropped = 0;

  [[nodiscard]] int lacking_pages(int length) const {
    return ceil_div(length, kPageTokens) - static_cast<int>(pages.size());
  }
};

/// A unit that the runner has to copy in every layer, ahead of its next step.
struct CacheCopy {
  nn::CachePool pool;
  int from, to;
};

class CacheAllocator {
 public:
  CacheAllocator(const nn::CacheShape& shape, int window)
      : pages_(shape.pages),
        window_pages_(shape.window_pages),
        slots_(shape.slots),
        holders_(shape.pages),
        window_(window) {}

  [[nodiscard]] int total_pages() const { return static_cast<int>(holders_.size()); }
  [[nodiscard]] int available_pages() const { return pages_.available(); }
  /// Gives a sequence a slot, and the pages for `length` tokens, which must be available.
  void reserve(Allocation& allocation, int length);
  /// Moves its window over a step that ends before position `end`.
  void begin_step(Allocation& allocation, int end);
  void end_step(Allocation& allocation, int end);

  /// Returns a further holder of the first `count` pages.
  Allocation share_pages(const Allocation& from, int count);
  /// Copies the recurrent state and the window.
  void copy_state(const Allocation& from, Allocation& to);
  /// Appends a copy of a page, for which one must be available. The original may have just been
  /// released.
  void copy_page(int page, Allocation& to);
  /// Returns a spare slot, for the state after a drafted token.
  int take_slot() { return slots_.take(); }
  void release_slots(std::span<const int> slots) { slots_.release(slots); }
  /// Returns the copies since the last call, which must be made in this order.
  std::vector<CacheCopy> take_copies() { return std::exchange(copies_, {}); }

  void keep_pages(Allocation& allocation, int count);
  void release_state(Allocation& allocation);
  void release(Allocation& allocation) {
    keep_pages(allocation, 0);
    release_state(allocation);
  }

 private:
  /// Some numbers that are free. The last is taken first, so that few are ever touched.
  class Pool {
   public:
    explicit Pool(int count) : free_(count) { std::iota(free_.rbegin(), free_.rend(), 0); }

    [[nodiscard]] int available() const { return static_cast<int>(free_.size()); }
    int take() {
      const int number = free_.back();
      free_.pop_back();
      return number;
    }
    void release(std::span<const int> numbers) {
      free_.insert(free_.end(), numbers.rbegin(), numbers.rend());
    }

   private:
    std::vector<int> free_;
  };

  int add_page(Allocation& allocation);

  Pool pages_, window_pages_, slots_;
  std::vector<int> holders_;  ///< of each page
  int window_;
  std::vector<CacheCopy> copies_;
};

}  // namespace switchglu::engine
