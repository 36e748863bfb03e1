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

std::size_t workspace_bytes(const Linear& linear);
void run(const Kernels& kernels, const Linear& linear);

}  // namespace linear

/// A product on weights in MLX's layout.
namespace in_place {

std::size_t workspace_bytes(const Gather& gather);
void run(const Kernels& kernels, const Gather& gather);

}  // namespace in_place

void run_gating(const Kernels& kernels, const Gating& gating);
void run_selection(const Selection& selection);

std::size_t ordering_workspace_bytes();
void run_ordering(const Ordering& ordering);
void run_taking(const Taking& taking);
void run_adding(const Adding& adding);
void run_id_mapping(const IdMapping& mapping);
void run_column_gather(const ColumnGather& gather);

void run_quantizing(const GroupsToQuantize& groups);
void run_dequantizing(const GroupsToDequantize& groups);

void run_embedding(const Embedding& embedding);
void run_norm(const Norm& norm);
void run_rotation(const Rotation& rotation);
std::size_t workspace_bytes(const Attention& attention);
void run_attention(const Kernels& kernels, const Attention& attention);
void run_penalties(const Penalties& penalties);
void run_drawing(const Drawing& drawing);

}  // namespace switchglu::cpu
