#pragma once

// Grouped GEMMs on unpacked weights in MLX's layout, and the sorts that go with them. They allocate
// nothing, and on a GPU only launch kernels. Weights that are used more than once are quicker
// repacked, in a `SwitchLinear` or a `SwitchGLU`.

#include <cstddef>
#include <optional>

#include "switchglu/error.h"
#include "switchglu/plan.h"
#include "switchglu/quantize.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// y[b] = x[lhs_indices[b]] * transpose(w[rhs_indices[b]])
///
/// Indices count matrices along all leading dimensions, and the two broadcast against each other.
/// Without them an operand's own leading dimensions broadcast. An index that is out of range gives
/// zeros.
struct GatherQmm {
  TensorView x;  ///< [..., M, K]
  Quantized w;   ///< [..., N, K]
  /// The shapes give the group size or the bits. If neither is set, the bits are the mode's own.
  Quantization how = {};
  std::optional<TensorView> lhs_indices = {};
  std::optional<TensorView> rhs_indices = {};
};

/// y = silu(gather_qmm(x, gate, rhs_indices = indices)) * x_up, with nothing rounded in between.
///
///     x               indices          x_up
///     [..., 1, 1, K]  [..., T]         [..., T, 1, N]
///     [M, 1, K]       [M] or [M, 1]    [M, 1, N] or [M, 1, 1, N]    as `gather_sort` leaves them
struct FusedGate {
  TensorView x;
  Quantized gate;
  TensorView indices;
  TensorView x_up;  ///< of x's type
  Quantization how = {};
};

/// What the caller must provide. Finding it reads no tensor's data.
struct Needs {
  Shape shape;  ///< of the result, which has x's type
  std::size_t workspace_bytes = 0;
};

Needs needs(const GatherQmm& call);
void gather_qmm(const GatherQmm& call, const MutableTensorView& y, const Context& context,
                const Options& options = Options::from_environment());

Needs needs(const FusedGate& call);
void fused_gate_qmv_silu_mul(const FusedGate& call, const MutableTensorView& y,
                             const Context& context,
                             const Options& options = Options::from_environment());

/// Orders the n (token, expert) pairs by expert, keeping the order of those that share one. Ids
/// outside [0, `kMaxExperts`) come last.
struct GatherSort {
  TensorView x;        ///< [..., M, K], a matrix for each token
  TensorView indices;  ///< [..., k]
};

struct Sorted {
  MutableTensorView x;          ///< [n, M, K]
  MutableTensorView indices;    ///< [n], of the unsorted ones' type
  MutableTensorView inv_order;  ///< [n] of int32: where each pair went
};

Needs needs(const GatherSort& pairs);
void gather_sort(const GatherSort& pairs, const Sorted& sorted, const Context& context);

/// Returns the dimensions of `inv_order`, and then those of x after its first.
Shape unsorted_shape(const Shape& x, const Shape& inv_order);
/// y[i] = x[inv_order[i]], or zeros if that is out of range.
void scatter_unsort(const TensorView& x, const TensorView& inv_order, const MutableTensorView& y,
                    void* stream = nullptr);

}  // namespace switchglu
