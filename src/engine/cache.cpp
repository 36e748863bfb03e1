#include "engine/cache.h"

#include <algorithm>

namespace switchglu::engine {

nn::CacheShape cache_shape(const ModelSpec& model, int pages, int sequences, int step_tokens) {
  // A window may start inside a page, and a step's tokens may end inside another.
  const std::int64_t each = ceil_div(model.window - 1, kPageTokens) + 2;
  const std::int64_t windows = sequences * each + step_tokens / kPageTokens;
  const std::int64_t tokens = std::int64_t{pages} * kPageTokens;
  return {.pages = pages,
          .window_pages = model.window < kMaxContext
                              ? static_cast<int>(std::min<std::int64_t>(windows, pages))
                              : 0,
          .slots = sequences,
          .max_length = static_cast<int>(std::min<std::int64_t>(tokens, model.context_length))};
}

void CacheAllocator::reserve(Allocation& allocation, int length) {
  if (allocation.slot == Allocation::kNoSlot) allocation.slot = slots_.take();
  while (allocation.lacking_pages(length) > 0) allocation.pages.push_back(pages_.take());
}

void CacheAllocator::begin_step(Allocation& allocation, int end) {
  if (window_ == kMaxContext) return;
  while (std::ssize(allocation.window_pages) * kPageTokens < end)
    allocation.window_pages.push_back(window_pages_.take());
}

void CacheAllocator::end_step(Allocation& allocation, int end) {
  const int unseen = std::max(end - window_ + 1, 0) / kPageTokens;
  window_pages_.release(
      std::span(allocation.window_pages).first(unseen).subspan(allocation.dropped));
  allocation.dropped = unseen;
}

void CacheAllocator::release(Allocation& allocation) {
  pages_.release(allocation.pages);
  window_pages_.release(std::span(allocation.window_pages).subspan(allocation.dropped));
  if (allocation.slot != Allocation::kNoSlot) slots_.release({&allocation.slot, 1});
  allocation = {};
}

}  // namespace switchglu::engine
