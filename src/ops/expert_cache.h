#pragma once

// The operators of a device's cache of experts that live in host memory. The cache's state and its
// policy are on the device, so a call whose experts are all cached needs nothing of the host. Every
// choice follows from the calls so far and from fixed costs, and none from timing.

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "ops/handoff.h"

namespace switchglu {

/// Times, in units of the CPU's reading of one expert.
struct MissCosts {
  float fetch = 1;  ///< of an expert over the link
  float token = 0;  ///< of the CPU's arithmetic for one token of an expert

  [[nodiscard]] SWITCHGLU_INLINE float on_host(float tokens) const {
    return fmaxf(tokens * token, 1);
  }
};

/// Of the pairs in the calls that went through `PlaceExperts` or a `GemvChain`.
struct CacheCounts {
  std::uint64_t hits, fetched, on_host;
};

/// One layer's cache. An expert's *heat* is the share of recent calls that used it, as a moving
/// average. It joins recency and frequency, as the LRFU policy does.
struct ExpertCacheState {
  static constexpr int kFullHeat = 1 << 16;
  static constexpr int kMemoryCalls = 32;

  int slots = 0;
  std::int32_t* slot_of_expert = nullptr;  ///< or `kNoId`
  std::int32_t* expert_in_slot = nullptr;  ///< or `kNoId`
  std::int32_t* heat = nullptr;
  CacheCounts* counts = nullptr;
  /// Whether the slots are scratch memory, and so empty at the start of every call.
  bool forgets = false;
};

/// An expert that has to be written to the slot `to`.
struct Transfer {
  int expert;
  int to;
  int from;  ///< its slot in the cache, or `kNoId` for host memory
};

struct TransferList {
  int* count = nullptr;
  Transfer* items = nullptr;
};

/// A group's shared memory: each expert's pairs in a call.
struct ExpertUses : std::array<std::uint32_t, kMaxExperts> {
  template <class Group>
  SWITCHGLU_INLINE void count(const Routing& routing) {
    for_each_column<Group>(routing.experts, [&](int expert) { (*this)[expert] = 0; });
    Group::sync();
    for_each_column<Group>(routing.pairs(), [&](int pair) {
      if (const int expert = routing.expert(pair); expert != kNoId)
        Group::atomic_add((*this)[expert], 1);
    });
    Group::sync();
  }
};

/// Decides where each pair of a short call runs. Hits run on the device. Of the misses, it fetches
/// as many as make the link and the CPU finish together, and posts the rest to the CPU. It leans
/// towards fetching an expert that is hotter than the one that it would evict, for the later hits.
struct PlaceExperts {
  /// A fetch is credited with the misses that it should save in so many calls.
  static constexpr float kHorizonCalls = 8;

  Routing routing;        ///< to the experts of the bank that is cached
  int layer_experts = 0;  ///< of all banks. The others' always run on the host.
  ExpertCacheState cache;
  MissCosts costs;
  TransferList fetches;
  std::int32_t* slots = nullptr;  ///< of each pair, or `kNoId` unless it runs on the device
  /// Without a mailbox, every miss is fetched for which there is a slot.
  Handoff handoff = {};
  HostRequest request = {};
  HandoffInput input = {};

  template <class Group>
  SWITCHGLU_INLINE void run(ExpertUses& uses) const {
    uses.count<Group>(routing);
    float host_time = 0;
    for_each_column<Group>(routing.experts, [&](int expert) {
      constexpr int kStep = ExpertCacheState::kFullHeat / ExpertCacheState::kMemoryCalls;
      if (cache.forgets) cache.slot_of_expert[expert] = cache.expert_in_slot[expert] = kNoId;
      const bool is_cached = cache.slot_of_expert[expert] != kNoId;
      std::int32_t& heat = cache.heat[expert];
      heat += (uses[expert] > 0 ? kStep : 0) - heat / ExpertCacheState::kMemoryCalls;
      if (uses[expert] == 0) return;
      if (is_cached) Group::atomic_add(cache.counts->hits, uses[expert]);
      if (!is_cached) host_time += costs.on_host(static_cast<float>(uses[expert]));
    });
    host_time = Group::sum(host_time);
    const int fetched = host_time > 0 ? choose_fetches<Group>(uses, host_time) : 0;
    if (Group::rank() == 0) *fetches.count = fetched;
    for_each_column<Group>(routing.pairs(), [&](int pair) { slots[pair] = slot_of(pair); });
    if (handoff.mailbox == nullptr) return;

    const bool may_need_host = host_time > 0 || layer_experts > routing.experts;
    if (const int on_host = may_need_host ? count_host_pairs<Group>() : 0; on_host > 0) {
      if (Group::rank() == 0) Group::atomic_add(cache.counts->on_host, on_host);
      handoff.post<Group>(request, routing, input, [&](int pair) { return host_expert(pair); });
    } else if (Group::rank() == 0) {
      handoff.progress->call = Handoff::Progress::Call::kLocal;
    }
  }

 private:
  [[nodiscard]] SWITCHGLU_INLINE int slot_of(int pair) const {
    const int expert = routing.expert(pair);
    return expert == kNoId ? kNoId : cache.slot_of_expert[expert];
  }
  /// Returns the pair's expert among all the layer's, unless the device runs it.
  [[nodiscard]] SWITCHGLU_INLINE int host_expert(int pair) const {
    return slot_of(pair) != kNoId
               ? kNoId
               : Ids::checked(routing.expert_map(routing.ids.at(pair)), layer_experts);
  }

  template <class Group>
  [[nodiscard]] SWITCHGLU_INLINE int count_host_pairs() const {
    float own = 0;
    for_each_column<Group>(routing.pairs(),
                           [&](int pair) { own += host_expert(pair) != kNoId ? 1.0F : 0.0F; });
    return static_cast<int>(Group::sum(own));
  }

  /// Returns the index below `count` that has the greatest `rank_of`, the first of equals, or
  /// `kNoId` if every rank is 0.
  template <class Group, class RankOf>
  SWITCHGLU_INLINE static int best(int count, const RankOf& rank_of) {
    std::uint64_t key = 0;
    for_each_column<Group>(count, [&](int index) {
      const std::uint64_t rank = rank_of(index);
      if (rank > 0) key = std::max(key, rank * kMaxExperts + (kMaxExperts - 1 - index));
    });
    key = Group::max(key);
    return key == 0 ? kNoId : static_cast<int>(kMaxExperts - 1 - key % kMaxExperts);
  }

  /// Moves misses from the CPU to the link, those with the most tokens first, while that pays.
  template <class Group>
  [[nodiscard]] SWITCHGLU_INLINE int choose_fetches(const ExpertUses& uses, float host_time) const {
    constexpr std::uint64_t kAboveHeat = std::uint64_t{2} * ExpertCacheState::kFullHeat;
    const auto heat_of = [&](int expert) { return expert == kNoId ? 0 : cache.heat[expert]; };
    for (int count = 0;; ++count) {
      const int expert = best<Group>(routing.experts, [&](int each) -> std::uint64_t {
        if (uses[each] == 0 || cache.slot_of_expert[each] != kNoId) return 0;
        return uses[each] * kAboveHeat + cache.heat[each];
      });
      const int slot = best<Group>(cache.slots, [&](int each) -> std::uint64_t {
        const int holder = cache.expert_in_slot[each];
        return holder != kNoId && uses[holder] > 0 ? 0 : kAboveHeat - heat_of(holder);
      });
      if (expert == kNoId || slot == kNoId) return count;

      const int evicted = cache.expert_in_slot[slot];
      const float link_time = static_cast<float>(count) * costs.fetch;
      const float rest = host_time - costs.on_host(static_cast<float>(uses[expert]));
      const float saved_now = fmaxf(link_time, host_time) - fmaxf(link_time + costs.fetch, rest);
      const float saved_later = kHorizonCalls / ExpertCacheState::kFullHeat *
                                static_cast<float>(heat_of(expert) - heat_of(evicted));
      if (handoff.mailbox != nullptr && saved_now + (cache.forgets ? 0 : saved_later) <= 0)
        return count;

      host_time = rest;
      Group::sync();
      if (Group::rank() == 0) {
        if (evicted != kNoId) cache.slot_of_expert[evicted] = kNoId;
        cache.slot_of_expert[expert] = slot;
        cache.expert_in_slot[slot] = expert;
        fetches.items[count] = {expert, slot, kNoId};
        Group::atomic_add(cache.counts->fetched, uses[expert]);
      }
      Group::sync();
    }
  }
};

/// Lists the experts that a call uses, each for the slot of its own number. It leaves the cache as
/// it is.
struct ListExperts {
  Routing routing;                               ///< without tokens for all the experts
  const std::int32_t* slot_of_expert = nullptr;  ///< null where none is cached
  TransferList list;

  template <class Group>
  SWITCHGLU_INLINE void run(ExpertUses& uses) const {
    uses.count<Group>(routing);
    const int share = ceil_div(routing.experts, +Group::kSize);
    const int first = std::min(Group::rank() * share, routing.experts);
    const int end = std::min(first + share, routing.experts);
    const auto is_used = [&](int expert) { return routing.tokens == 0 || uses[expert] > 0; };
    int own = 0;
    for (int expert = first; expert < end; ++expert) own += is_used(expert) ? 1 : 0;
    int place = Group::exclusive_sum(own);
    for (int expert = first; expert < end; ++expert) {
      if (!is_used(expert)) continue;
      list.items[place++] = {expert, expert,
                             slot_of_expert == nullptr ? kNoId : slot_of_expert[expert]};
    }
    if (Group::rank() == Group::kSize - 1) *list.count = place;
  }
};

/// Makes those of a list's transfers whose experts lie from `first` to before `end`. An expert from
/// host memory is repacked to the device's layout on its way.
struct FetchExperts {
  TransferList list;
  ExpertBank to;
  /// The experts from `first` on in the host's layout, at addresses that the device can read.
  ExpertBank host;
  const std::byte* cached = nullptr;  ///< slots like those of `to`
  int first = 0;
  int end = INT_MAX;
};

}  // namespace switchglu
