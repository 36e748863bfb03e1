#pragma once

// From a request and the checkpoint's defaults to the sampling parameters of each new token.

#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "families/model_spec.h"
#include "ops/penalties.h"
#include "ops/sample.h"
#include "switchglu/model.h"

namespace switchglu::engine {

/// What generation_config.json says, or config.json without that file. The names and their meanings
/// are those of transformers.
struct GenerationConfig {
  GenerationConfig(const Checkpoint& checkpoint, const ModelSpec& spec);

  SamplingParams params;
  float repetition_penalty = 1;
  std::vector<int> eos_ids;  ///< of both files
  // These two hold only tokens of the vocabulary.
  std::vector<int> suppress_tokens;
  std::vector<int> begin_suppress_tokens;
  int min_new_tokens = 0;
  int min_length = 0;
  /// The keys that would change what transformers generates, and that are not followed here.
  std::vector<std::string> ignored;
};

/// What is done to a sequence's logits before a token is drawn from them.
struct Penalty {
  float repetition_penalty = 1;
  std::span<const int> repeated = {};  ///< distinct tokens
  std::span<const LogitBias> biased = {};
  std::span<const int> suppressed = {};
  std::span<const std::uint32_t> allowed = {};

  /// Returns the size of its lists.
  [[nodiscard]] int words() const {
    return static_cast<int>(repeated.size() + 2 * biased.size() + suppressed.size() +
                            allowed.size());
  }
};

/// Above it, the sampler's fixed point would not tell neighbouring logits apart.
inline constexpr float kMaxTemperature = 100;
inline constexpr float kMinPenalty = 0.01F;
inline constexpr float kMaxPenalty = 100;

/// One sequence's sampling. It depends only on the sequence's tokens, so neither the batch nor
/// preemption changes it.
class SamplingState {
 public:
  /// Refuses a value out of range. `config` must outlive this.
  SamplingState(const Generation& generation, const GenerationConfig& config, int vocabulary);

  /// Moves on past a token that was drawn.
  void append(int token);
  /// See `Batcher::allow`.
  void allow(std::span<const std::uint32_t> tokens);

  // These are for the next token, and last until `append`.

  /// The parameters of a later token, which is `ahead` of that one, differ only in their noise.
  [[nodiscard]] SamplingParams params(int ahead = 0) const;
  [[nodiscard]] Penalty penalty() const {
    return {repetition_penalty_, repeated_, biased_, suppressed_, allowed_};
  }
  /// Returns the size of that without a mask, and with all that a later token may have suppressed.
  [[nodiscard]] int most_penalty_words() const;

 private:
  void update_bias(int token);
  void update_mask();

  const GenerationConfig* config_;
  int vocabulary_;
  SamplingParams params_;  ///< whose noise is the seed
  float repetition_penalty_;
  int prompt_length_;
  int length_;
  std::vector<int> repeated_;  ///< the distinct tokens so far, sorted; empty without a penalty
  float presence_penalty_;
  float frequency_penalty_;
  std::map<int, float> logit_bias_;
  std::map<int, int> counts_;      ///< of the new tokens; empty without those two penalties
  std::vector<LogitBias> biased_;  ///< sorted by token
  std::vector<int> suppressed_;
  std::vector<std::uint32_t> allowed_;
};

}  // namespace switchglu::engine
