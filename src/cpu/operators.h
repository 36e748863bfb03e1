#pragma once

// The CPU's side of `Backend`.

#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "ops/backend.h"

namespace switchglu::cpu {

// Heuristics, in heuristics.cpp. They are pure functions of the shapes and the processor.

/// `first` is the call's first matrix, and `may_round` says whether a kernel may dequantize the
/// weights to the activations' type. The path and the size of the workspace are left to the caller.
CallPlan choose_kernel(const MatrixSpec& first, bool may_round, const ExpertCall& call,
                       const OpContext& context);
const Kernels& kernels_of(const CallPlan& plan);
/// Returns the kernels that round nothing.
const Kernels& tiled_kernels(const OpContext& context);

// The experts, in gemm/experts.cpp.

CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call, const OpContext& context);
CallPlan plan(const MatrixSpec& spec, const ExpertCall& call, const OpContext& context);
void run(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
         const OpContext& context);
void run(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
         const OpContext& context);

// The operators.

/// Below this size an operator is quicker on one thread.
inline constexpr int kWorthElements = 1 << 15;

void run(const Add& op, const OpContext& context);
void run(const AddHostResults& op, const OpContext& context);
void run(const Argsort& op, const OpContext& context);
void run(const Attention& op, const OpContext& context);
void run(const Dequantize& op, const OpContext& context);
void run(const Embedding& op, const OpContext& context);
void run(const FetchExperts& op, const OpContext& context);
void run(const GatedActivation& op, const OpContext& context);
void run(const GatedDeltaRule& op, const OpContext& context);
void run(const GatherColumns& op, const OpContext& context);
void run(const GatherRows& op, const OpContext& context);
void run(const Gemm& op, const OpContext& context);
void run(const ListExperts& op, const OpContext& context);
void run(const LogProbs& op, const OpContext& context);
void run(const Penalties& op, const OpContext& context);
void run(const PlaceExperts& op, const OpContext& context);
void run(const Quantize& op, const OpContext& context);
void run(const RopeAppend& op, const OpContext& context);
void run(const Sample& op, const OpContext& context);
void run(const SelectKeys& op, const OpContext& context);
void run(const TopK& op, const OpContext& context);
void run(const UnpackedGemm& op, const OpContext& context);

template <RowOperator Op>
void run(const Op& op, const OpContext& /*context*/) {
  visit_float(op.dtype, [&]<class X>(X) {
    if constexpr (VectorOperator<Op>) {
      parallel_for(op.row_count() * op.row_columns() > kWorthElements, op.row_count(),
                   [&](int row) { op.template run<WholeRow, X>(row); });
    } else {
      parallel_for(op.row_count() > 1, op.row_count(),
                   [&](int row) { op.template run<OneThread, X>(row); });
    }
  });
}

// The others need no workspace.
std::size_t workspace_of(const Argsort& op);
std::size_t workspace_of(const Attention& op);
std::size_t workspace_of(const Gemm& op);
std::size_t workspace_of(const SelectKeys& op);
std::size_t workspace_of(const UnpackedGemm& op);

// Packing, in pack.cpp.

/// Writes every byte of each matrix's layout.
void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
          std::int64_t slot_bytes);
OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* packed);
/// Packs so many `rows`, without a bias, as one matrix of `layout`, on this thread alone.
void pack_rows(const StoredMatrix& matrix, int rows, const Layout& layout, std::byte* out);

}  // namespace switchglu::cpu
