#pragma once

// From a request and the checkpoint's defaults to the sampling parameters of each new token.

#include <span>
#include <vector>

#include "model/generation_config.h"
#include "model/step.h"
#include "switchglu/model.h"

namespace switchglu::model {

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

  // These are for the next token, and last until `append`.
  [[nodiscard]] Draw draw() const;
  [[nodiscard]] Penalty penalty() const { return {repetition_penalty_, repeated_, suppressed_}; }

 private:
  void update_mask();

  const GenerationConfig* config_;
  int vocabulary_;
  Draw draw_;  ///< whose noise is the seed
  float repetition_penalty_;
  int prompt_length_;
  int length_;
  std::vector<int> repeated_;  ///< the distinct tokens so far, sorted; empty without a penalty
  std::vector<int> suppressed_;
};

}  // namespace switchglu::model
