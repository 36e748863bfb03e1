#pragma once

// The launches of one call, and the workspace that they share.

#include <cstddef>

#include "backend/backend.h"
#include "cuda/runtime.h"

namespace switchglu::cuda {

std::size_t workspace_bytes(const GluSpec& spec, const Problem& problem);
std::size_t workspace_bytes(const MatrixSpec& spec, const Problem& problem);

void forward(const PackedGlu& weights, const Call& call, const Gpu& gpu);
void forward(const PackedMatrix& weights, const Call& call, const Gpu& gpu);

/// Loads every kernel that a call may need for `format`.
void prepare_forward(const Format& format, const Gpu& gpu);

}  // namespace switchglu::cuda
