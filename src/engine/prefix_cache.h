#pragma once

// Prefix caching. A sequence that ends leaves its allocation here as an *entry*. A later prompt
// shares the whole pages that it has in common with one, and gets a copy of the page where they
// part. Entries give their pages up on demand, the least recently used first.
//
// Attention can resume anywhere in an entry. A model that `needs_snapshots` can resume only at an
// entry's end, where the entry also has a recurrent state and a window. Such entries are called
// *snapshots*, and their number is bounded.

#include <list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache.h"

namespace switchglu::engine {

/// Some tokens, and the sequences with which they may be shared. See `Generation::cache_salt`.
struct Prefix {
  std::span<const int> ids;
  const std::optional<std::string>& salt;

  /// Returns how many first tokens it may share with another.
  [[nodiscard]] int shared_with(const Prefix& other) const;
};

class PrefixCache {
 public:
  /// Where a prompt can resume.
  struct Match {
    const Allocation* source = nullptr;
    int length = 0;
    /// The most that it has in common with any entry, which may lack a snapshot there.
    int common = 0;
  };

  PrefixCache(CacheAllocator& allocator, const Capacity& capacity, bool has_snapshots);

  [[nodiscard]] bool is_on() const { return max_entries_ > 0; }
  [[nodiscard]] bool has_snapshots() const { return has_snapshots_; }

  [[nodiscard]] Match find(const Prefix& prompt) const;
  /// Returns an allocation that has the match's tokens. Its source may be a running sequence's.
  /// Eviction must be able to free a page.
  Allocation resume(const Match& match);
  /// Takes over an allocation that has the prefix's tokens.
  void keep(const Prefix& prefix, Allocation allocation);
  /// Keeps a copy of a running sequence as it is now, if there is room.
  void take_snapshot(const Prefix& prefix, const Allocation& allocation);
  /// Evicts until so many pages are available. Returns false if that is not enough.
  bool make_room(int pages);
  void clear();

 private:
  struct Entry {
    std::vector<int> ids;
    std::optional<std::string> salt;
    Allocation allocation;

    [[nodiscard]] Prefix prefix() const { return {ids, salt}; }
  };
  using Position = std::list<Entry>::iterator;

  /// Makes way for a new entry. Returns false if there is no need of one.
  bool make_way_for(const Prefix& prefix);
  Position evict(Position entry);

  CacheAllocator& allocator_;
  bool has_snapshots_;
  std::size_t max_entries_;
  std::list<Entry> entries_;  ///< the least recently used first
};

}  // namespace switchglu::engine
