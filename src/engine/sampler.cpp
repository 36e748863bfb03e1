#include "engine/sampler.h"

#include <algorithm>
#include <iterator>
#include <random>

#include "core/random.h"
#include "core/refuse.h"

namespace switchglu::engine {

namespace {

float checked(std::string_view name, float value, float least, float most) {
  if (value >= least && value <= most) return value;
  refuse("{} is {}: expected a number from {} to {}", name, value, least, most);
}

SamplingParams resolve(const Sampling& sampling, const SamplingParams& defaults) {
  const int top_k = sampling.top_k.value_or(defaults.top_k);
  if (top_k < 0) refuse("top_k is {}: expected 0, which keeps all tokens, or more", top_k);
  const auto random_seed = [] {
    std::random_device entropy;
    return std::uint64_t{entropy()} << 32 | entropy();
  };
  const float temperature = sampling.temperature.value_or(defaults.temperature);
  return {.temperature = checked("temperature", temperature, 0, kMaxTemperature),
          .top_k = top_k,
          .top_p = checked("top_p", sampling.top_p.value_or(defaults.top_p), 0, 1),
          .min_p = checked("min_p", sampling.min_p.value_or(defaults.min_p), 0, 1),
          .noise = sampling.seed ? *sampling.seed : random_seed()};
}

}  // namespace

SamplingState::SamplingState(const Generation& generation, const GenerationConfig& config,
                             int vocabulary)
    : config_(&config),
      vocabulary_(vocabulary),
      params_(resolve(generation.sampling, config.params)),
      repetition_penalty_(
          checked("repetition_penalty",
                  generation.sampling.repetition_penalty.value_or(config.repetition_penalty),
                  kMinPenalty, kMaxPenalty)),
      prompt_length_(static_cast<int>(generation.prompt.size())),
      length_(prompt_length_),
      presence_penalty_(checked("presence_penalty", generation.sampling.presence_penalty, -2, 2)),
      frequency_penalty_(
          checked("frequency_penalty", generation.sampling.frequency_penalty, -2, 2)),
      logit_bias_(generation.sampling.logit_bias) {
  if (logit_bias_.size() > Sampling::kMaxBiases)
    refuse("logit_bias has {} tokens: expected at most {}", logit_bias_.size(),
           Sampling::kMaxBiases);
  for (const auto& [token, bias] : logit_bias_) {
    if (token < 0 || token >= vocabulary)
      refuse("logit_bias has the token {}: expected 0 to {}", token, vocabulary - 1);
    biased_.push_back({token, checked("a value of logit_bias", bias, -100, 100)});
  }
  if (repetition_penalty_ != 1) {
    repeated_ = generation.prompt;
    std::ranges::sort(repeated_);
    repeated_.erase(std::ranges::unique(repeated_).begin(), repeated_.end());
  }
  update_mask();
  if (!generation.allowed.empty()) allow(generation.allowed);
}

void SamplingState::allow(std::span<const std::uint32_t> tokens) {
  if (std::ssize(tokens) != ceil_div(vocabulary_, 32))
    refuse("the allowed tokens have {} words: expected {}", tokens.size(),
           ceil_div(vocabulary_, 32));
  allowed_.assign(tokens.begin(), tokens.end());
  suppressed_.clear();  // Together they could leave no token.
}

void SamplingState::update_bias(int token) {
  const auto given = logit_bias_.find(token);
  const float bias = (given == logit_bias_.end() ? 0 : given->second) - presence_penalty_ -
                     frequency_penalty_ * static_cast<float>(++counts_[token]);
  auto place = std::ranges::lower_bound(biased_, token, {}, &LogitBias::token);
  if (place == biased_.end() || place->token != token) place = biased_.insert(place, {token, 0});
  place->bias = bias;
}

void SamplingState::append(int token) {
  ++length_;
  allowed_.clear();
  if (presence_penalty_ != 0 || frequency_penalty_ != 0) update_bias(token);
  if (repetition_penalty_ != 1) {
    const auto place = std::ranges::lower_bound(repeated_, token);
    if (place == repeated_.end() || *place != token) repeated_.insert(place, token);
  }
  update_mask();
}

SamplingParams SamplingState::params(int ahead) const {
  SamplingParams next = params_;
  next.noise = Random(params_.noise, length_ + ahead).bits();
  return next;
}

int SamplingState::most_penalty_words() const {
  const std::size_t suppressed = config_->suppress_tokens.size() + config_->eos_ids.size();
  return Penalty{.repeated = repeated_, .biased = biased_}.words() + static_cast<int>(suppressed);
}

void SamplingState::update_mask() {
  const int new_tokens = length_ - prompt_length_;
  suppressed_ = config_->suppress_tokens;
  const auto more = std::back_inserter(suppressed_);
  if (new_tokens == 0) std::ranges::copy(config_->begin_suppress_tokens, more);
  if (new_tokens < config_->min_new_tokens || length_ < config_->min_length) {
    std::ranges::copy_if(config_->eos_ids, more,
                         [&](int id) { return id >= 0 && id < vocabulary_; });
  }
}

}  // namespace switchglu::engine
