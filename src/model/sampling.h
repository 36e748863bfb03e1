#pragma once

// From what a caller and a checkpoint say of sampling to what a device needs.

#include <vector>

#include "backend/drawing.h"
#include "checkpoint/checkpoint.h"
#include "switchglu/model.h"

namespace switchglu::model {

struct Defaults {
  Draw draw;
  std::vector<int> eos_ids;
};

/// From generation_config.json, and the end tokens from config.json too.
Defaults read_defaults(const Checkpoint& checkpoint);

/// Refuses a value out of range. The result's noise is the seed.
Draw resolve(const Sampling& sampling, const Draw& defaults);

/// For the token at one position, whatever the batch.
Draw draw_at(Draw draw, int position);

}  // namespace switchglu::model
