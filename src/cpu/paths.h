#pragma once

#include <cstddef>

#include "backend/backend.h"
#include "cpu/kernels.h"

namespace switchglu::cpu {

namespace fused {

std::size_t workspace_bytes(const GluSpec& spec, int tokens, int top_k);
void run(const Kernels& kernels, const PackedGlu& weights, const Call& call);

}  // namespace fused

namespace gather_qmm {

std::size_t workspace_bytes(const GluSpec& spec, int tokens, int top_k);
void run(const Kernels& kernels, const PackedGlu& weights, const Call& call);

}  // namespace gather_qmm

/// One projection, which gives each pair's own row.
namespace linear {

std::size_t workspace_bytes(const MatrixSpec& spec, int tokens, int top_k);
void run(const Kernels& kernels, const PackedMatrix& weights, const Call& call);

}  // namespace linear

void run_gating(const Kernels& kernels, const Gating& gating);

}  // namespace switchglu::cpu
