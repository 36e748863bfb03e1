#pragma once

// Writing and reading the values between the projections (`Hidden`).
//
// A product of two projections can pass float16's 65504 where the layer's result does not. A writer
// sees only 16 values of a row, so it scales those by a power of two of their own. Before the next
// product the row is *aligned* to its largest exponent, by which the sums are then multiplied.
// Nearly always every exponent is 0, and there is nothing to align.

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
  const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
  return {switchglu::activate(activation, gate.x, up.x, sigmoid),
          switchglu::activate(activation, gate.y, up.y, sigmoid)};
}

/// Stores couple number `couple` of the whole buffer if `wanted`, and returns whether it had to be
/// scaled. A whole warp calls this, with a strip's eight couples in lanes `kLaneStride` apart.
template <class X, int kLaneStride>
__device__ bool store_hidden(const Hidden& hidden, std::int64_t couple, float2 values,
                             bool wanted) {
  constexpr int kStripCouples = kStripRows / 2;
  int exponent = 0;
  if constexpr (kHasExponents<X>) {
    float largest = fmaxf(fabsf(values.x), fabsf(values.y));
    // Values stay below 2^15, so that they cannot round up to infinity either.
    if (__any_sync(ptx::kWholeWarp, largest >= 0x1p15F)) {
#pragma unroll 1
      for (int distance = 1; distance < kStripCouples; distance *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(ptx::kWholeWarp, largest, distance * kLaneStride));
      }
      exponent = max(static_cast<int>(bits_of(largest) >> 23) - (127 + 14), 0);
      values = {values.x * exp2_of(-exponent), values.y * exp2_of(-exponent)};
    }
    if (wanted && (couple & (kStripCouples - 1)) == 0) hidden.exponents[couple >> 3] = exponent;
  }
  if (wanted) static_cast<Couple<X>*>(hidden.data)[couple] = couple_of<X>(values.x, values.y);
  return wanted && exponent != 0;
}

/// A row's largest exponent. A whole warp calls this.
__device__ inline int largest_exponent(const Input& x, int row) {
  const int count = x.pitch / kStripRows;
  const std::uint8_t* exponents = x.exponents + std::int64_t{row} * count;
  int largest = 0;
#pragma unroll 4
  for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) {
    largest = max(largest, static_cast<int>(exponents[i]));
  }
  return __reduce_max_sync(ptx::kWholeWarp, largest);
}

/// Brings `count` values of a row, from `first` on, to the exponent `largest`. A whole warp calls
/// this.
__device__ inline void align_exponents(const Input& x, int row, int first, int count, int largest,
                                       Float16* values) {
#pragma unroll 1
  for (int i = threadIdx.x % kWarpSize; i < min(count, x.pitch - first); i += kWarpSize) {
    const int exponent = x.exponents[(std::int64_t{row} * x.pitch + first + i) / kStripRows];
    values[i] = from_float<Float16>(to_float(values[i]) * exp2_of(exponent - largest));
  }
}

/// Gives a whole row one exponent, in place. A whole warp calls this.
__device__ inline void align_row(const Hidden& hidden, int pitch, int row) {
  const Input x{.pitch = pitch, .exponents = hidden.exponents};
  const int largest = largest_exponent(x, row);
  if (largest == 0) return;
  const std::int64_t first = std::int64_t{row} * pitch;
  align_exponents(x, row, 0, pitch, largest, static_cast<Float16*>(hidden.data) + first);
  __syncwarp();
  for (int i = threadIdx.x % kWarpSize; i < pitch / kStripRows; i += kWarpSize) {
    hidden.exponents[first / kStripRows + i] = largest;
  }
}

/// The exponent of an input row that has only one.
template <class X>
__device__ int row_exponent(const Input& x, int row) {
  if (!kHasExponents<X> || x.exponents == nullptr) return 0;
  return x.exponents[std::int64_t{row} * (x.pitch / kStripRows)];
}

}  // namespace switchglu::cuda
