#pragma once

// Writing and reading the values between the projections (`Hidden`).
//
// Their product of two projections can pass float16's 65504 where the layer's result does not. The
// writer sees only 16 values of a row, so it scales those by a power of two of their own. The
// reader brings a row's staged values to its largest exponent, and multiplies its sums by that.
// Nearly always every exponent is 0 and the reader does nothing.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/mma.cuh"
#include "cuda/product.h"
#include "formats/activate.h"

namespace switchglu::cuda {

template <class X>
inline constexpr bool kHasExponents = std::is_same_v<X, Float16>;

__device__ inline float exp2_of(int exponent) { return float_from_bits((127 + exponent) << 23); }

__device__ inline float2 activate(const Activation& activation, float2 gate, float2 up) {
  const auto sigmoid = [](float z) { return __fdividef(1, 1 + __expf(-z)); };
  return {switchglu::activate(activation, gate.x, up.x, sigmoid),
          switchglu::activate(activation, gate.y, up.y, sigmoid)};
}

/// Stores couple number `couple` of the whole buffer, if `wanted`. A whole warp calls this, with a
/// strip's eight couples in lanes `kLaneStride` apart.
template <class X, int kLaneStride>
__device__ void store_hidden(const Hidden& hidden, std::int64_t couple, float2 values,
                             bool wanted) {
  constexpr int kStripCouples = kStripRows / 2;
  if constexpr (kHasExponents<X>) {
    float largest = fmaxf(fabsf(values.x), fabsf(values.y));
#pragma unroll
    for (int distance = 1; distance < kStripCouples; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(ptx::kWholeWarp, largest, distance * kLaneStride));
    }
    // Leaves the values below 2^15, so that they cannot round up to infinity either.
    const int exponent = max(static_cast<int>(bits_of(largest) >> 23) - (127 + 14), 0);
    const float shrink = exp2_of(-exponent);
    values = {values.x * shrink, values.y * shrink};
    if (wanted && couple % kStripCouples == 0) hidden.exponents[couple / kStripCouples] = exponent;
  }
  if (wanted) static_cast<Couple<X>*>(hidden.data)[couple] = couple_of<X>(values.x, values.y);
}

/// A row's largest exponent. Each `kLanes` neighbouring lanes of a whole warp share a row.
template <int kLanes>
__device__ int largest_exponent(const Input& x, int pair) {
  const int count = x.pitch / kStripRows;
  const std::uint8_t* exponents = x.exponents + std::int64_t{pair} * count;
  int largest = 0;
#pragma unroll 4
  for (int i = threadIdx.x % kLanes; i < count; i += kLanes) {
    largest = max(largest, static_cast<int>(exponents[i]));
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(ptx::kWholeWarp, largest, distance));
  }
  return largest;
}

/// Brings a slab's columns of a staged row to the exponent `largest`. A whole warp calls this.
template <class V>
__device__ void align_exponents(const Input& x, int pair, int slab, int largest,
                                std::uint32_t staged_row) {
  auto* values = ptx::shared<Float16>(staged_row);
#pragma unroll 1
  for (int i = threadIdx.x % kWarpSize; i < V::kSlabColumns; i += kWarpSize) {
    const int column = slab * V::kSlabColumns + i;
    if (column >= x.pitch) break;
    const int exponent = x.exponents[(std::int64_t{pair} * x.pitch + column) / kStripRows];
    values[i] = from_float<Float16>(to_float(values[i]) * exp2_of(exponent - largest));
  }
}

}  // namespace switchglu::cuda
