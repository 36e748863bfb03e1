#include "nn/offload/cost_model.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>

namespace switchglu::nn {

MissCosts estimate_miss_costs(double link_bandwidth, int threads) {
  // These are bytes of weights a second. The second is what 16 cores of a server read while the
  // link reads too. With less, as on a desktop, the memory limits both sides however they divide.
  constexpr double kThreadReads = 12e9;
  constexpr double kMemoryReads = 80e9;
  constexpr double kThreadMultiplies = 25e9;  // for one token
  const double reads = std::min(threads * kThreadReads, kMemoryReads);
  return {static_cast<float>(reads / link_bandwidth),
          static_cast<float>(reads / (threads * kThreadMultiplies))};
}

MissPath choose_miss_path(std::int64_t tokens, int top_k, int experts, const MissCosts& costs) {
  // Overlapping the link with the arithmetic outweighs copying a fifth of the experts in vain.
  constexpr double kWorthPrefetching = 0.8;
  const double share = std::min(static_cast<double>(top_k) / experts, 1.0);
  const double used = 1 - std::pow(1 - share, static_cast<double>(tokens));
  const auto tokens_each = static_cast<float>(static_cast<double>(tokens) * share / used);
  // A call that uses most experts finds none to evict, so the CPU would get all of its misses.
  if (tokens <= kMaxHandoffTokens && costs.on_host(tokens_each) <= std::max(costs.fetch, 1.0F))
    return MissPath::kSplit;
  return used < kWorthPrefetching ? MissPath::kOnDemand : MissPath::kPrefetch;
}

void HitRateWatch::update(const CacheCounts& counts) {
  // At this rate the misses of a top-8 layer cost less than the launches that a chain saves.
  constexpr std::uint64_t kPairsForEachMiss = 32;
  const std::uint64_t misses =
      counts.fetched - window_start_.fetched + counts.on_host - window_start_.on_host;
  const std::uint64_t pairs = counts.hits - window_start_.hits + misses;
  if (pairs < window_pairs_) return;
  seldom_misses_ = misses * kPairsForEachMiss <= pairs;
  window_start_ = counts;
}

std::vector<int> divide_slots(std::span<const LayerSize> layers, std::size_t bytes,
                              double max_share) {
  std::vector<int> slots(layers.size());
  // The next slot goes to the layer that would then have the least share, and of equals the first.
  using Claim = std::pair<double, std::size_t>;
  std::priority_queue<Claim, std::vector<Claim>, std::greater<>> claims;
  const auto claim = [&](std::size_t layer) {
    const double share = (slots[layer] + 0.5) / layers[layer].experts;
    if (share < std::min(max_share, 1.0)) claims.emplace(share, layer);
  };
  for (std::size_t layer = 0; layer < layers.size(); ++layer) claim(layer);
  while (!claims.empty()) {
    const std::size_t layer = claims.top().second;
    claims.pop();
    if (std::cmp_less(bytes, layers[layer].slot_bytes)) continue;
    bytes -= layers[layer].slot_bytes;
    ++slots[layer];
    claim(layer);
  }
  return slots;
}

}  // namespace switchglu::nn
