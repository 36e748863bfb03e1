#pragma once

// The launches of one call.

#include "backend/backend.h"
#include "cuda/runtime.h"

namespace switchglu::cuda {

#ifdef SWITCHGLU_WITH_WGMMA
inline constexpr bool kBuiltWithWgmma = true;
#else
inline constexpr bool kBuiltWithWgmma = false;
#endif

void forward(const PackedGlu& weights, const Call& call, const Gpu& gpu);
void forward(const PackedMatrix& weights, const Call& call, const Gpu& gpu);

/// Loads every kernel that a call may need for `format`.
void prepare_forward(const Format& format, const Gpu& gpu);

}  // namespace switchglu::cuda
