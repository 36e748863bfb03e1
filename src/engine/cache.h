#pragma once

// Who has which part of the cache. A running sequence has a slot for its recurrent state, and pages
// for all of its tokens. The layers with a sliding window have a smaller pool of their own, of
// which it keeps only the pages that its next token will see.

#include <numeric>
#include <span>
#include <vector>

#include "nn/decoder/forward.h"

namespace switchglu::engine {

/// Returns the shape with `pages`, for so many `sequences` in steps of at most `step_tokens`. The
/// windows' pool is large enough never to run out first.
nn::CacheShape cache_shape(const ModelSpec& model, int pages, int sequences, int step_tokens);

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

class CacheAllocator {
 public:
  CacheAllocator(const nn::CacheShape& shape, int window)
      : pages_(shape.pages),
        window_pages_(shape.window_pages),
        slots_(shape.slots),
        window_(window) {}

  [[nodiscard]] int available_pages() const { return pages_.available(); }
  /// Gives a sequence a slot, and the pages for `length` tokens, which must be available.
  void reserve(Allocation& allocation, int length);
  /// Moves its window over a step that ends before position `end`.
  void begin_step(Allocation& allocation, int end);
  void end_step(Allocation& allocation, int end);
  void release(Allocation& allocation);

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

  Pool pages_, window_pages_, slots_;
  int window_;
};

}  // namespace switchglu::engine
