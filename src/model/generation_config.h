#pragma once

#include <string>
#include <vector>

#include "backend/drawing.h"
#include "checkpoint/checkpoint.h"
#include "model/architecture.h"

namespace switchglu::model {

/// What generation_config.json says, or config.json without that file. The names and their meanings
/// are those of transformers.
struct GenerationConfig {
  GenerationConfig(const Checkpoint& checkpoint, const Architecture& architecture);

  Draw draw;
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

}  // namespace switchglu::model
