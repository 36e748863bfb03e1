#include "model/sampling.h"

#include <algorithm>
#include <random>

#include "core/random.h"
#include "core/refuse.h"

namespace switchglu::model {
namespace {

/// Above it, the sampler's fixed point would not tell neighbouring logits apart.
constexpr float kHottest = 100;

float checked(std::string_view name, float value, float most) {
  if (value >= 0 && value <= most) return value;
  refuse("{} is {}: expected a number from 0 to {}", name, value, most);
}

float read_share(const Json& value, float most, float otherwise) {
  if (!value) return otherwise;
  if (value.number() < 0 || value.number() > most)
    value.reject(fmt::format("a number from 0 to {}", most));
  return static_cast<float>(value.number());
}

}  // namespace

Defaults read_defaults(const Checkpoint& checkpoint) {
  const Json file = checkpoint.companion("generation_config.json");
  const auto get = [&](std::string_view key) {
    return file ? file[key] : checkpoint.config().find({key});
  };
  Defaults defaults;
  defaults.draw = {
      .temperature = get("do_sample").flag(false) ? read_share(get("temperature"), kHottest, 1) : 0,
      .top_k = get("top_k") ? std::max(get("top_k").integer(), 0) : 0,
      .top_p = read_share(get("top_p"), 1, 1),
      .min_p = read_share(get("min_p"), 1, 0)};
  for (const Json& ends : {file["eos_token_id"], checkpoint.config().find({"eos_token_id"})}) {
    if (!ends) continue;
    for (const Json& end : ends.is_list() ? ends.elements() : std::vector{ends}) {
      if (std::ranges::count(defaults.eos_ids, end.integer()) == 0)
        defaults.eos_ids.push_back(end.integer());
    }
  }
  return defaults;
}

Draw resolve(const Sampling& sampling, const Draw& defaults) {
  const int top_k = sampling.top_k.value_or(defaults.top_k);
  if (top_k < 0) refuse("top_k is {}: expected 0, which keeps all tokens, or more", top_k);
  const auto random_seed = [] {
    std::random_device entropy;
    return std::uint64_t{entropy()} << 32 | entropy();
  };
  return {.temperature =
              checked("temperature", sampling.temperature.value_or(defaults.temperature), kHottest),
          .top_k = top_k,
          .top_p = checked("top_p", sampling.top_p.value_or(defaults.top_p), 1),
          .min_p = checked("min_p", sampling.min_p.value_or(defaults.min_p), 1),
          .noise = sampling.seed ? *sampling.seed : random_seed()};
}

Draw draw_at(Draw draw, int position) {
  draw.noise = Random(draw.noise, position).bits();
  return draw;
}

}  // namespace switchglu::model
