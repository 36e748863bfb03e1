#include "engine/drafter.h"

#include <algorithm>

namespace switchglu::engine {

namespace {

/// A single token recurs too often to predict anything.
constexpr int kShortestMatch = 2;
/// The search ends at a match of this length, which bounds its time in a text that repeats itself.
constexpr int kLongestMatch = 16;
/// What a run of rejections may cost after a run of successes.
constexpr float kMaxCredit = 16;
/// The account divides by a token's cost, so a `draft_cost` of 0 is raised to this.
constexpr float kLeastCost = 1e-6F;
/// The GPU idles for this share of a lone token's step while it waits for the host.
constexpr float kPause = 0.15F;
/// The acceptance rate follows about the last 16 drafts.
constexpr float kDecay = 15.0F / 16;

}  // namespace

DraftCost::DraftCost(const ModelRunner& runner, int decoding)
    // An MTP head also computes its keys and values in the steps that draft nothing.
    : allowance(runner.mtp_head() != nullptr ? 0.02F : 0.04F) {
  const nn::Decoder& model = runner.decoder();
  // A further token adds this share of a lone token's step, for its own experts and arithmetic. The
  // rest is launches, and reading the weights that all tokens share.
  float own = model.device() == Device::cpu() ? 0.65F : 0.3F;
  if (!model.host_experts().empty()) own = 0.8F;  // Its own experts are most of the misses.
  const auto sequences = static_cast<float>(decoding);
  const float tokens_per_lone_step = sequences / (1 - own + own * sequences);
  token = own * tokens_per_lone_step;
  if (const nn::Decoder* head = runner.mtp_head())
    token += static_cast<float>(head->token_bytes()) / static_cast<float>(model.token_bytes());
  if (const auto percent = runner.options().draft_cost)
    token = std::max(static_cast<float>(*percent) / 100, kLeastCost);
  pause = std::min(kPause * tokens_per_lone_step, token);
}

int DraftAccount::affordable(const DraftCost& cost) const {
  return cost.token < 1 ? static_cast<int>(std::max(credit_, 0.0F) / cost.token) : 0;
}

int DraftAccount::best_length(int most, const DraftCost& cost) const {
  const float rate = accepted_ / tried_;
  int length = 1;
  float chance = rate;  // that the whole draft is accepted
  float tokens = 1 + rate;
  // One more token helps if it comes sooner than the others do on average.
  while (length < most &&
         chance * rate / cost.token > tokens / (1 + static_cast<float>(length) * cost.token)) {
    ++length;
    chance *= rate;
    tokens += chance;
  }
  return length;
}

void DraftAccount::record(int drafted, int accepted, const DraftCost& cost) {
  const float gain = static_cast<float>(accepted) - static_cast<float>(drafted) * cost.token;
  credit_ = std::min(credit_ + cost.allowance + gain, kMaxCredit);
  if (drafted == 0) return;
  accepted_ = kDecay * accepted_ + static_cast<float>(accepted);
  tried_ = kDecay * tried_ + static_cast<float>(std::min(accepted + 1, drafted));
}

std::vector<int> look_up_draft(std::span<const int> ids, int most) {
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

}  // namespace switchglu::engine
