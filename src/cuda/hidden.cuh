#pragma once

// Writing and reading `Hidden` rows.
//
// A product of two projections can pass float16's 65504 where the layer's result does not. A writer
// sees only 16 values of a row, so it scales those by a power of two of their own. A reader
// *aligns* the row to its largest exponent as it stages it, and multiplies its sums by that. Nearly
// always every exponent is 0, and there is nothing to do.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/mma.cuh"
#include "cuda/product.h"

namespace switchglu::cuda {

template <class X>
inline constexpr bool kHasExponents = std::is_same_v<X, Float16>;

__device__ inline float magnitude(float2 values) { return fmaxf(fabsf(values.x), fabsf(values.y)); }

/// Scales a strip's 16 values into float16's range, and returns their exponent.
template <int kLaneStride>
__device__ int fit_float16(float2& values) {
  float largest = magnitude(values);
#pragma unroll 1
  for (int distance = 1; distance < kStripRows / 2; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(ptx::kWholeWarp, largest, distance * kLaneStride));
  }
  const int exponent = max(static_cast<int>(bits_of(largest) >> 23) - (126 + kFloat16Exponent), 0);
  values = {values.x * exp2_of(-exponent), values.y * exp2_of(-exponent)};
  return exponent;
}

/// Readies a couple at `column`, in each of the `rows` that is not negative, for being stored as X.
/// A whole warp calls this, with a strip's eight couples in lanes `kLaneStride` apart.
template <class X, int kLaneStride, int kCount>
__device__ __forceinline__ void fit_hidden(const Hidden& hidden, int pitch, int column,
                                           const int (&rows)[kCount], float2 (&values)[kCount]) {
  if constexpr (kHasExponents<X>) {
    bool mine = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      mine |= rows[i] >= 0 && magnitude(values[i]) >= exp2_of(kFloat16Exponent);
    }
    if (!__any_sync(ptx::kWholeWarp, mine)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int exponent = fit_float16<kLaneStride>(values[i]);
      if (rows[i] < 0 || column % kStripRows != 0) continue;
      hidden.exponents[static_cast<unsigned>(rows[i] * pitch + column) / kStripRows] = exponent;
      if (hidden.largest != nullptr) atomicMax(hidden.largest + rows[i], exponent);
    }
  }
}

/// Stores one couple, unless `row` is negative, where the exponents may not have been cleared.
template <class X, int kLaneStride>
__device__ void store_hidden(const Hidden& hidden, int pitch, int row, int column, float2 couple) {
  const unsigned at = row * pitch + column;
  if (kHasExponents<X> && row >= 0 && column % kStripRows == 0)
    hidden.exponents[at / kStripRows] = 0;
  float2 values[] = {couple};
  fit_hidden<X, kLaneStride>(hidden, pitch, column, {row}, values);
  if (row >= 0)
    static_cast<Couple<X>*>(hidden.data)[at / 2] = couple_of<X>(values[0].x, values[0].y);
}

template <class X>
__device__ const X* row_of(const Input& x, unsigned row) {
  return static_cast<const X*>(x.data) + std::uint64_t{row} * static_cast<unsigned>(x.pitch);
}

/// The largest exponent of a row's columns from `first` to `end`. A whole warp calls this.
__device__ inline int largest_exponent(const Input& x, int row, unsigned first, unsigned end) {
  constexpr int kLoads = 4;  // in flight at once
  const std::uint8_t* exponents = x.exponents + static_cast<unsigned>(row * x.pitch) / kStripRows;
  const unsigned last = min(end, x.pitch) / kStripRows - 1;
  unsigned largest = 0;
#pragma unroll 1
  for (unsigned at = first / kStripRows; at <= last; at += kLoads * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      largest = max(largest, unsigned{exponents[min(at + i * kWarpSize + lane_index(), last)]});
    }
  }
  return __reduce_max_sync(ptx::kWholeWarp, largest);
}

/// Puts a row's 16 bytes from `column` on in shared memory, where they are not aligned in memory or
/// have to be aligned to its `largest` exponent. Zeros follow the row's end.
template <class X>
__device__ void stage_slowly(std::uint32_t to, const Input& x, const X* row, int column,
                             int largest) {
  float factor = 1;
  if (kHasExponents<X> && largest != 0 && column < x.pitch) {
    const unsigned at = row + column - static_cast<const X*>(x.data);
    factor = exp2_of(x.exponents[at / kStripRows] - largest);
  }
#pragma unroll 1
  for (int i = 0; i < static_cast<int>(16 / sizeof(X)); ++i) {
    const float value = column + i < x.pitch ? to_float(row[column + i]) : 0;
    ptx::shared<X>(to)[i] = from_float<X>(factor * value);
  }
}

}  // namespace switchglu::cuda
