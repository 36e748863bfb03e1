#pragma once

#include "backend/gating.h"
#include "cuda/runtime.h"

namespace switchglu::cuda {

void launch_gating(const Gating& gating, const Gpu& gpu);

}  // namespace switchglu::cuda
