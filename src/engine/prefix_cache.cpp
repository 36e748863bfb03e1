#include "engine/prefix_cache.h"

#include <algorithm>
#include <utility>

namespace switchglu::engine {

namespace {

/// It bounds the time to find a match, which looks at every entry.
constexpr int kMaxEntries = 512;

}  // namespace

int Prefix::shared_with(const Prefix& other) const {
  if (!salt || salt != other.salt) return 0;
  const auto length = static_cast<int>(std::min(ids.size(), other.ids.size()));
  int at = 0;
  while (at + kPageTokens <= length && std::equal(&ids[at], &ids[at] + kPageTokens, &other.ids[at]))
    at += kPageTokens;
  while (at < length && ids[at] == other.ids[at]) ++at;
  return at;
}

PrefixCache::PrefixCache(CacheAllocator& allocator, const Capacity& capacity, bool has_snapshots)
    : allocator_(allocator),
      has_snapshots_(has_snapshots),
      max_entries_(has_snapshots ? capacity.snapshots : kMaxEntries) {
  if (!capacity.caches_prefixes) max_entries_ = 0;
}

PrefixCache::Match PrefixCache::find(const Prefix& prompt) const {
  Match best;
  for (const Entry& entry : entries_) {
    const int shared = prompt.shared_with(entry.prefix());
    best.common = std::max(best.common, shared);
    if (shared < std::max(best.length, kPageTokens) ||
        (has_snapshots_ && shared < std::ssize(entry.ids)))
      continue;
    best.source = &entry.allocation;
    best.length = shared;
  }
  return best;
}

Allocation PrefixCache::resume(const Match& match) {
  if (match.source == nullptr) return {};
  const auto used = std::ranges::find(entries_, match.source,
                                      [](const Entry& entry) { return &entry.allocation; });
  if (used != entries_.end()) entries_.splice(entries_.end(), entries_, used);

  const int whole = match.length / kPageTokens;
  Allocation resumed = allocator_.share_pages(*match.source, whole);
  if (has_snapshots_) allocator_.copy_state(*match.source, resumed);
  if (match.length % kPageTokens != 0) {
    const int last = match.source->pages[whole];
    make_room(1);  // This may evict the source.
    allocator_.copy_page(last, resumed);
  }
  return resumed;
}

bool PrefixCache::make_way_for(const Prefix& prefix) {
  const auto length = static_cast<int>(prefix.ids.size());
  if (!is_on() || !prefix.salt || length < kPageTokens) return false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const int shared = prefix.shared_with(entry->prefix());
    const bool is_extended = shared == std::ssize(entry->ids);
    if (shared == length && (is_extended || !has_snapshots_)) {
      entries_.splice(entries_.end(), entries_, entry);
      return false;
    }
    entry = is_extended && !has_snapshots_ ? evict(entry) : std::next(entry);
  }
  if (entries_.size() == max_entries_) evict(entries_.begin());
  return true;
}

void PrefixCache::keep(const Prefix& prefix, Allocation allocation) {
  if (!make_way_for(prefix)) {
    allocator_.release(allocation);
    return;
  }
  allocator_.keep_pages(allocation, ceil_div(static_cast<int>(prefix.ids.size()), kPageTokens));
  if (!has_snapshots_) allocator_.release_state(allocation);
  entries_.push_back({{prefix.ids.begin(), prefix.ids.end()}, prefix.salt, std::move(allocation)});
}

void PrefixCache::take_snapshot(const Prefix& prefix, const Allocation& allocation) {
  if (!make_way_for(prefix) || !make_room(1)) return;
  Allocation copy = resume({&allocation, static_cast<int>(prefix.ids.size())});
  entries_.push_back({{prefix.ids.begin(), prefix.ids.end()}, prefix.salt, std::move(copy)});
}

bool PrefixCache::make_room(int pages) {
  while (allocator_.available_pages() < pages && !entries_.empty()) {
    // An entry's first pages are the likeliest to be wanted again.
    Entry& oldest = entries_.front();
    const int kept = static_cast<int>(oldest.allocation.pages.size()) - 1;
    if (has_snapshots_ || kept == 0) {
      evict(entries_.begin());
    } else {
      allocator_.keep_pages(oldest.allocation, kept);
      oldest.ids.resize(static_cast<std::size_t>(kept) * kPageTokens);
    }
  }
  return allocator_.available_pages() >= pages;
}

void PrefixCache::clear() {
  while (!entries_.empty()) evict(entries_.begin());
}

PrefixCache::Position PrefixCache::evict(Position entry) {
  allocator_.release(entry->allocation);
  return entries_.erase(entry);
}

}  // namespace switchglu::engine
