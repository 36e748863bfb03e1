#include "engine/cache.h"

#include <algorithm>

namespace switchglu::engine {

bool has_recurrent_state(const ModelSpec& model) {
  return std::ranges::any_of(model.layers, [](const LayerSpec& layer) {
    return layer.ngrams || std::holds_alternative<DeltaNetSpec>(layer.mixer);
  });
}

/// In a larger batch drafts would hardly pay, and each may take a slot of tens of megabytes.
int step_drafts(const ModelSpec& model, const Capacity& capacity) {
  return std::min(capacity.sequences * capacity.drafts, has_recurrent_state(model) ? 16 : 64);
}

bool needs_snapshots(const ModelSpec& model) {
  return model.window < kMaxContext || has_recurrent_state(model) ||
         std::ranges::any_of(
             model.layers,
             [](const LayerSpec& layer) {
               const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
               return attention != nullptr && attention->index;
             });
}

nn::CacheShape cache_shape(const ModelSpec& model, const Capacity& capacity, int step_tokens) {
  const int holders = capacity.sequences + capacity.snapshots;
  const auto max_length = static_cast<int>(
      std::min<std::int64_t>(std::int64_t{capacity.pages} * kPageTokens, model.context_length));
  // A window may start inside a page, and a step's tokens may end inside another.
  const std::int64_t each =
      std::min(ceil_div(model.window - 1, kPageTokens) + 2, ceil_div(max_length, kPageTokens));
  std::int64_t windows = holders * each + step_tokens / kPageTokens;
  // Where no page is shared, each window's page has a page of the first pool to itself.
  if (!capacity.caches_prefixes) windows = std::min<std::int64_t>(windows, capacity.pages);
  return {.pages = capacity.pages,
          .window_pages = model.window < kMaxContext ? static_cast<int>(windows) : 0,
          .slots = holders + (has_recurrent_state(model) ? step_drafts(model, capacity) : 0),
          .max_length = max_length,
          .takes_drafts = capacity.drafts > 0};
}

int CacheAllocator::add_page(Allocation& allocation) {
  const int page = allocation.pages.emplace_back(pages_.take());
  holders_[page] = 1;
  return page;
}

void CacheAllocator::reserve(Allocation& allocation, int length) {
  if (allocation.slot == Allocation::kNoSlot) allocation.slot = slots_.take();
  while (allocation.lacking_pages(length) > 0) add_page(allocation);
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

Allocation CacheAllocator::share_pages(const Allocation& from, int count) {
  Allocation shared{.pages = {from.pages.begin(), from.pages.begin() + count}};
  for (const int page : shared.pages) ++holders_[page];
  return shared;
}

void CacheAllocator::copy_state(const Allocation& from, Allocation& to) {
  to.slot = slots_.take();
  copies_.push_back({nn::CachePool::kSlots, from.slot, to.slot});
  to.window_pages = from.window_pages;
  to.dropped = from.dropped;
  for (int& page : std::span(to.window_pages).subspan(to.dropped)) {
    const int original = std::exchange(page, window_pages_.take());
    copies_.push_back({nn::CachePool::kWindowPages, original, page});
  }
}

void CacheAllocator::copy_page(int page, Allocation& to) {
  const int copy = add_page(to);
  if (copy != page) copies_.push_back({nn::CachePool::kPages, page, copy});
}

void CacheAllocator::keep_pages(Allocation& allocation, int count) {
  for (std::vector<int>& pages = allocation.pages; std::ssize(pages) > count; pages.pop_back()) {
    if (--holders_[pages.back()] == 0) pages_.release({&pages.back(), 1});
  }
}

void CacheAllocator::release_state(Allocation& allocation) {
  window_pages_.release(std::span(allocation.window_pages).subspan(allocation.dropped));
  if (allocation.slot != Allocation::kNoSlot) release_slots({&allocation.slot, 1});
  allocation = {.pages = std::move(allocation.pages)};
}

}  // namespace switchglu::engine
