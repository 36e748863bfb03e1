#include "engine/drafter.h"

#include <algorithm>

namespace switchglu::engine {

namespace {

/// A single token recurs too often to predict anything.
constexpr int kShortestMatch = 2;
/// The search ends at a match of this length, which bounds its time in a text that repeats itself.
constexpr int kLongestMatch = 16;
/// What rejected drafts may cost, for each step.
constexpr float kAllowance = 0.04F;
/// What a run of rejections may cost after a run of successes.
constexpr float kMaxCredit = 16;

/// Returns the time of a further token. About half of a lone token's step reads weights that
/// further tokens share, and the other half its own experts. A batch shares the first half already.
float cost_of_token(int decoding) {
  return static_cast<float>(decoding) / static_cast<float>(decoding + 1);
}

}  // namespace

std::vector<int> Drafter::propose(std::span<const int> ids, int most, int decoding) const {
  most = std::min(most, static_cast<int>(credit_ / cost_of_token(decoding)));
  if (most <= 0) return {};
  // The longest match wins, and of equals the latest.
  const auto length = static_cast<int>(ids.size());
  int matched = 0;
  int source = 0;
  for (int end = length - 1; end > 0 && matched < kLongestMatch; --end) {
    const int longest = std::min(end, kLongestMatch);
    int count = 0;
    while (count < longest && ids[end - 1 - count] == ids[length - 1 - count]) ++count;
    if (count <= matched) continue;
    matched = count;
    source = end;
  }
  if (matched < kShortestMatch) return {};
  // A longer match is likelier to go on. A draft that reaches the end repeats itself.
  std::vector<int> draft(std::min(most, matched));
  for (int i = 0; int& token : draft) token = ids[source + i++ % (length - source)];
  return draft;
}

void Drafter::record(int further, int accepted, int decoding) {
  const float cost = static_cast<float>(further) * cost_of_token(decoding);
  credit_ = std::min(credit_ + kAllowance + static_cast<float>(accepted) - cost, kMaxCredit);
}

}  // namespace switchglu::engine
