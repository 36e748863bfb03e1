#pragma once

// The launches of the operators that stand alone.

#include <cstddef>

#include "backend/backend.h"
#include "cuda/runtime.h"

namespace switchglu::cuda {

void launch(const Linear& linear, const Gpu& gpu);
void launch(const Gating& gating, const Gpu& gpu);
void launch(const Gather& gather, const Gpu& gpu);
void launch(const Selection& selection, const Gpu& gpu);
void launch(const Ordering& ordering, const Gpu& gpu);
void launch(const Taking& taking, const Gpu& gpu);
void launch(const Adding& adding, const Gpu& gpu);
void launch(const IdMapping& mapping, const Gpu& gpu);
void launch(const ColumnGather& gather, const Gpu& gpu);
void launch(const GroupsToQuantize& groups, const Gpu& gpu);
void launch(const GroupsToDequantize& groups, const Gpu& gpu);
void launch(const Embedding& embedding, const Gpu& gpu);
void launch(const Norm& norm, const Gpu& gpu);
void launch(const Rotation& rotation, const Gpu& gpu);
void launch(const Attention& attention, const Gpu& gpu);
void launch(const Penalties& penalties, const Gpu& gpu);
void launch(const Drawing& drawing, const Gpu& gpu);

std::size_t workspace_bytes(const Attention& attention, const Gpu& gpu);
std::size_t workspace_bytes(const Gather& gather);
std::size_t workspace_bytes(const Ordering& ordering);

/// Those that are part of a layer's or a block's call. See `prepare`.
void prepare_selection(const Gpu& gpu);
void prepare_rows(const Gpu& gpu);
/// And of a model's step.
void prepare_norm(DType dtype, const Gpu& gpu);
void prepare_rotation(DType dtype, const Gpu& gpu);
void prepare_attention(DType dtype, const Gpu& gpu);
void prepare_penalties(const Gpu& gpu);
void prepare_drawing(const Gpu& gpu);

}  // namespace switchglu::cuda
