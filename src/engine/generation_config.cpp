#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "engine/sampler.h"

namespace switchglu::engine {

namespace {

// The settings that are not followed. These do nothing at the given number.
constexpr std::pair<std::string_view, double> kIgnoredNumbers[] = {
    {"diversity_penalty", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"frequency_penalty", 0},
    {"guidance_scale", 1},
    {"length_penalty", 1},
    {"max_length", 20},  // which older configurations spell out, as transformers' default
    {"no_repeat_ngram_size", 0},
    {"num_beam_groups", 1},
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"presence_penalty", 0},
    {"typical_p", 1}};
// These do nothing when they are false or an empty list.
constexpr std::string_view kIgnoredOthers[] = {"bad_words_ids",
                                               "constraints",
                                               "dola_layers",
                                               "exponential_decay_length_penalty",
                                               "force_words_ids",
                                               "forced_bos_token_id",
                                               "forced_eos_token_id",
                                               "max_new_tokens",
                                               "max_time",
                                               "remove_invalid_values",
                                               "sequence_bias",
                                               "stop_strings",
                                               "token_healing",
                                               "top_h",
                                               "watermarking_config"};

float read_number(const Json& value, float least, float most, float otherwise) {
  if (!value) return otherwise;
  const auto number = static_cast<float>(std::clamp(value.number(), -1e30, 1e30));
  if (number < least || number > most) {
    value.reject(fmt::format("a number from {} to {}", least, most));
  }
  return number;
}

int read_minimum(const Json& value) { return value ? std::max(value.integer(), 0) : 0; }

/// An id outside the vocabulary masks nothing, as in transformers.
std::vector<int> read_mask(const Json& value, int vocabulary) {
  if (!value) return {};
  std::set<int> tokens;
  for (const std::int64_t id : value.integers()) {
    if (id >= 0 && id < vocabulary) tokens.insert(static_cast<int>(id));
  }
  if (std::ssize(tokens) == vocabulary) value.reject("a list that leaves some token to draw");
  return {tokens.begin(), tokens.end()};
}

bool is_set(const Json& value) {
  return value.is_list() ? !value.elements().empty() : value && value.boolean().value_or(true);
}

}  // namespace

GenerationConfig::GenerationConfig(const Checkpoint& checkpoint, const ModelSpec& spec) {
  const Json file = checkpoint.sidecar("generation_config.json");
  const auto get = [&](std::string_view key) {
    return file ? file[key] : checkpoint.config().find({key});
  };
  const bool samples = get("do_sample").flag(false);
  params = {.temperature = samples ? read_number(get("temperature"), 0, kMaxTemperature, 1) : 0,
            .top_k = read_minimum(get("top_k")),
            .top_p = read_number(get("top_p"), 0, 1, 1),
            .min_p = read_number(get("min_p"), 0, 1, 0)};
  repetition_penalty = read_number(get("repetition_penalty"), kMinPenalty, kMaxPenalty, 1);
  suppress_tokens = read_mask(get("suppress_tokens"), spec.vocab_size);
  begin_suppress_tokens = read_mask(get("begin_suppress_tokens"), spec.vocab_size);
  min_new_tokens = read_minimum(get("min_new_tokens"));
  if (!get("min_new_tokens")) min_length = read_minimum(get("min_length"));

  for (const Json& ends : {file["eos_token_id"], checkpoint.config().find({"eos_token_id"})}) {
    if (!ends) continue;
    for (const Json& end : ends.is_list() ? ends.elements() : std::vector{ends}) {
      if (std::ranges::count(eos_ids, end.integer()) == 0) eos_ids.push_back(end.integer());
    }
  }

  for (const auto& [key, neutral] : kIgnoredNumbers) {
    const Json value = get(key);
    if (!value || value.number() == neutral) continue;
    // Every sequence ends with the context anyway.
    if (key == "max_length" && value.number() >= spec.context_length) continue;
    ignored.emplace_back(key);
  }
  for (const std::string_view key : kIgnoredOthers) {
    if (is_set(get(key))) ignored.emplace_back(key);
  }
  std::ranges::sort(ignored);
}

}  // namespace switchglu::engine
