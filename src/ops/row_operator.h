#pragma once

// Operators of independent rows, each of which has one definition for both devices. In each, X is
// the type of `dtype`.

#include <cmath>
#include <concepts>

#include "core/floats.h"

namespace switchglu {

/// Unless the operator is a `VectorOperator` too, a cooperative group calls `run<Group, X>(row)`.
template <class Op>
concept RowOperator = requires(const Op& op) {
  { op.row_count() } -> std::same_as<int>;
  { op.dtype } -> std::convertible_to<DType>;
};

/// Calls `visit(i)` for this thread's share of the `count` columns of a row.
template <class Group, class Visit>
SWITCHGLU_INLINE void for_each_column(int count, const Visit& visit) {
  for (int i = Group::rank(); i < count; i += Group::kSize) visit(i);
}

/// So many 16-bit values make one 16-byte load.
inline constexpr int kRowVector = 8;

/// A vector operator's rows are whole, aligned vectors of `kRowVector` columns, of which a GPU's
/// thread keeps one in registers. So all of a row's loads are in flight at once, and none is
/// repeated.
///
/// The device calls `run<Row, X>(row)`. A `Row(columns)` has these members, in which `values` and
/// `term` are functions of an index that only the `Row` interprets:
///
///     read(from)                    returns the `Values` there
///     read_any(from)                also takes null, whose values must not be used
///     write(to, values)             stores values, and returns them as they were stored
///     sum(term)                     a reduction, whose result every thread gets
///     inverse_rms(values, epsilon)  1 / sqrt(mean(values^2) + epsilon)
///     sigmoid(x)                    the device's quickest
///     wait()                        waits for the previous operator; only weights are read before
template <class Op>
concept VectorOperator = RowOperator<Op> && requires(const Op& op) {
  { op.row_columns() } -> std::same_as<int>;
  { Op::kMaxColumns } -> std::convertible_to<int>;
};

/// Returns 1 / sqrt(squares / count + epsilon), on a GPU to a few units in the last place.
SWITCHGLU_INLINE float inverse_rms(float squares, int count, float epsilon) {
#ifdef __CUDA_ARCH__
  return rsqrtf(__fdividef(squares, count) + epsilon);
#else
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
#endif
}

SWITCHGLU_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
SWITCHGLU_INLINE float silu(float x) { return x * sigmoid(x); }

}  // namespace switchglu
