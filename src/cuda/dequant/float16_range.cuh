#pragma once

// Writing and reading `Intermediate` rows, with block floating point where float16 would overflow.
//
// gate * up can pass float16's 65504 where the layer's result does not. A writer sees only 16
// values of a row, so it scales those by a power of two of their own. A reader rescales the row to
// its largest exponent as it loads it, and multiplies its accumulators by that. Nearly always every
// exponent is 0, and there is nothing to do.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/params.h"
#include "cuda/ptx/mma.cuh"

namespace switchglu::cuda {

template <class X>
inline constexpr bool kHasExponents = std::is_same_v<X, Float16>;

__device__ inline float magnitude(float2 values) { return fmaxf(fabsf(values.x), fabsf(values.y)); }

/// Scales an N-tile's 16 values into float16's range, and returns their exponent.
template <int kLaneStride>
__device__ int fit_float16(float2& values) {
  float largest = magnitude(values);
#pragma unroll 1
  for (int distance = 1; distance < kTileN / 2; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(ptx::kFullMask, largest, distance * kLaneStride));
  }
  const int exponent = max(static_cast<int>(bits_of(largest) >> 23) - (126 + kFloat16Exponent), 0);
  values = {values.x * exp2_of(-exponent), values.y * exp2_of(-exponent)};
  return exponent;
}

/// Prepares a packed pair at `column`, in each of the `rows` that is not negative, for being stored
/// as X. A whole warp calls this, with an N-tile's eight packed pairs in lanes `kLaneStride` apart.
template <class X, int kLaneStride, int kCount>
__device__ __forceinline__ void fit_intermediate(const Intermediate& intermediate, int stride,
                                                 int column, const int (&rows)[kCount],
                                                 float2 (&values)[kCount]) {
  if constexpr (kHasExponents<X>) {
    bool mine = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      mine |= rows[i] >= 0 && magnitude(values[i]) >= exp2_of(kFloat16Exponent);
    }
    if (!__any_sync(ptx::kFullMask, mine)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int exponent = fit_float16<kLaneStride>(values[i]);
      if (rows[i] < 0 || column % kTileN != 0) continue;
      intermediate.exponents[static_cast<unsigned>(rows[i] * stride + column) / kTileN] = exponent;
      if (intermediate.largest != nullptr) atomicMax(intermediate.largest + rows[i], exponent);
    }
  }
}

/// Stores one packed pair unless `row` is negative. It serves calls whose exponents have not been
/// cleared.
template <class X, int kLaneStride>
__device__ void store_intermediate(const Intermediate& intermediate, int stride, int row,
                                   int column, float2 pair) {
  const unsigned at = row * stride + column;
  if (kHasExponents<X> && row >= 0 && column % kTileN == 0) intermediate.exponents[at / kTileN] = 0;
  float2 values[] = {pair};
  fit_intermediate<X, kLaneStride>(intermediate, stride, column, {row}, values);
  if (row >= 0)
    static_cast<Packed2<X>*>(intermediate.data)[at / 2] = pack2<X>(values[0].x, values[0].y);
}

template <class X>
__device__ const X* row_of(const GemmInput& x, unsigned row) {
  return static_cast<const X*>(x.data) + std::uint64_t{row} * static_cast<unsigned>(x.stride);
}

/// Returns the largest exponent of a row's columns from `first` to `end`. A whole warp calls this.
__device__ inline int largest_exponent(const GemmInput& x, int row, unsigned first, unsigned end) {
  constexpr int kLoads = 4;  // in flight at once
  const std::uint8_t* exponents = x.exponents + static_cast<unsigned>(row * x.stride) / kTileN;
  const unsigned last = min(end, x.stride) / kTileN - 1;
  unsigned largest = 0;
#pragma unroll 1
  for (unsigned at = first / kTileN; at <= last; at += kLoads * kWarpSize) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      largest = max(largest, unsigned{exponents[min(at + i * kWarpSize + lane_index(), last)]});
    }
  }
  return __reduce_max_sync(ptx::kFullMask, largest);
}

/// Copies a row's 16-byte chunk at `column` to shared memory without `cp.async`, for a row that is
/// misaligned or must be rescaled to its `largest` exponent. Zeros follow the row's end.
template <class X>
__device__ void load_chunk_slowly(std::uint32_t to, const GemmInput& x, const X* row, int column,
                                  int largest) {
  float factor = 1;
  if (kHasExponents<X> && largest != 0 && column < x.stride) {
    const unsigned at = row + column - static_cast<const X*>(x.data);
    factor = exp2_of(x.exponents[at / kTileN] - largest);
  }
#pragma unroll 1
  for (int i = 0; i < static_cast<int>(16 / sizeof(X)); ++i) {
    const float value = column + i < x.stride ? to_float(row[column + i]) : 0;
    ptx::shared<X>(to)[i] = from_float<X>(factor * value);
  }
}

}  // namespace switchglu::cuda
