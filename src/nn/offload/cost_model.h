#pragma once

// The planner for experts in host memory. It is pure, and knows the machine only by what that is
// built for, so the same calls get the same plans on every run.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/expert_cache.h"

namespace switchglu::nn {

/// Estimates the costs for a link of so many bytes a second, and a CPU of so many threads.
MissCosts estimate_miss_costs(double link_bandwidth, int threads);

/// Where a call's misses run.
enum class MissPath : std::uint8_t {
  kSplit,     ///< some are fetched into the cache, and the CPU computes the others meanwhile
  kOnDemand,  ///< those that the call uses are fetched, once its routing is known
  kPrefetch,  ///< the call will use nearly all, so they may be copied ahead of its routing
};

MissPath choose_miss_path(std::int64_t tokens, int top_k, int experts, const MissCosts& costs);

/// Watches a model's hit rate. While nearly every pair hits, the cache has little to gain by
/// changing, and a layer is quicker as a `GemvChain`, which leaves the cache as it is.
class HitRateWatch {
 public:
  /// It judges by so many pairs or more at a time.
  explicit HitRateWatch(std::uint64_t window_pairs) : window_pairs_(window_pairs) {}

  /// Takes the counts of all the calls so far.
  void update(const CacheCounts& counts);
  [[nodiscard]] bool seldom_misses() const { return seldom_misses_; }

 private:
  std::uint64_t window_pairs_;
  CacheCounts window_start_{};
  bool seldom_misses_ = false;
};

struct LayerSize {
  int experts;
  std::int64_t slot_bytes;
};

/// Returns each layer's slots within `bytes`. The layers get equal shares of their experts, as
/// nearly as they can, and at most `max_share`.
std::vector<int> divide_slots(std::span<const LayerSize> layers, std::size_t bytes,
                              double max_share);

}  // namespace switchglu::nn
