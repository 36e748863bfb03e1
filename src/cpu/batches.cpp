#include "cpu/batches.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"

namespace switchglu::cpu {

Batches::Batches(Arena& arena, int pairs, int experts)
    : next_place_(arena.take<int>(experts)),
      places_(arena.take<int>(pairs)),
      sorted_(arena.take<int>(pairs)),
      batches_(arena.take<Batch>(std::min(pairs, experts) + pairs / kMaxBatch)) {}

void Batches::sort(const Routing& routing) {
  std::fill_n(next_place_, routing.experts, 0);
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int expert = routing.expert(pair);
    if (expert != Routing::kNoExpert) ++next_place_[expert];
  }

  count_ = 0;
  int place = 0;
  for (int expert = 0; expert < routing.experts; ++expert) {
    // An expert's batches are of even size, so that none decodes the weights for only a few tokens.
    for (int left = std::exchange(next_place_[expert], place); left > 0;) {
      const int count = ceil_div(left, ceil_div(left, kMaxBatch));
      batches_[count_++] = {expert, place, count, sorted_ + place};
      place += count;
      left -= count;
    }
  }

  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int expert = routing.expert(pair);
    if (expert == Routing::kNoExpert) continue;
    places_[pair] = next_place_[expert]++;
    sorted_[places_[pair]] = pair;
  }
}

}  // namespace switchglu::cpu
