#pragma once

#include "checkpoint/checkpoint.h"

namespace switchglu {

/// Returns whether a conversion to MLX's layout has added 1 to the norms of `MlxTraits::shifted`.
/// Where the family's converters differ, `preshifted_norm_weights` in config.json says, or else the
/// mean of those weights. Refuses a mean that fits neither.
bool has_shifted_norms(const Checkpoint& checkpoint);

}  // namespace switchglu
