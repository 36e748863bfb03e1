#pragma once

// `mma.sync` for every pairing of types, and the registers that it takes.

#include <cstdint>
#include <type_traits>

#include "core/floats.h"
#include "cuda/ptx/warp.cuh"

namespace switchglu::cuda {

namespace ptx {

#define SWITCHGLU_DEFINE_MMA(name, shape, type)                                \
  __device__ inline void name(float (&c)[4], uint4 a, uint2 b) {               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));         \
  }
SWITCHGLU_DEFINE_MMA(mma_bfloat16, "m16n8k16", "bf16")
SWITCHGLU_DEFINE_MMA(mma_float16, "m16n8k16", "f16")
SWITCHGLU_DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
#undef SWITCHGLU_DEFINE_MMA

}  // namespace ptx

/// A packed pair: two neighbouring values in registers.
template <class T>
struct alignas(2 * sizeof(T)) Packed2 {
  T left, right;

  __device__ float2 floats() const { return {to_float(left), to_float(right)}; }
};

/// A packed pair of 16-bit values is one word.
template <class T>
  requires(sizeof(T) == 2)
struct Packed2<T> {
  std::uint32_t bits;

  __device__ float2 floats() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {float_from_bits(bits << 16), float_from_bits(bits & 0xFFFF0000)};
    } else {
      return {to_float(Float16{static_cast<std::uint16_t>(bits)}),
              to_float(Float16{static_cast<std::uint16_t>(bits >> 16)})};
    }
  }
};

template <class T>
__device__ Packed2<T> pack2(float left, float right) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162 both = __floats2bfloat162_rn(left, right);
    return {load_unaligned<std::uint32_t>(&both)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const __half2 both = __floats2half2_rn(left, right);
    return {load_unaligned<std::uint32_t>(&both)};
  } else {
    return {left, right};
  }
}

/// float16 values are kept below 2 to this power, so that they cannot round up to infinity either.
inline constexpr int kFloat16Exponent = 15;

__device__ inline float exp2_of(int exponent) { return float_from_bits((127 + exponent) << 23); }

__device__ inline float2 times(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

/// Returns the part of `value` that TF32 holds exactly, or else the rest.
__device__ inline std::uint32_t tf32_part(float value, bool rest) {
  const std::uint32_t head = bits_of(value) & 0xFFFFE000;
  return rest ? bits_of(value - float_from_bits(head)) : head;
}

/// Adds w x to the accumulator `sums`, for 16 rows by 8 tokens over 16 columns, and rounds no
/// operand. Lane 4g + t holds the sums of rows (2g, 2g, 2g + 1, 2g + 1) and tokens
/// (2t, 2t + 1, 2t, 2t + 1).
///
/// Operands of one 16-bit type take one MMA. Others go through TF32, which holds either 16-bit type
/// exactly, and a float32 as the sum of two.
template <class W, class X>
__device__ void mma(float (&sums)[4], const Packed2<W>* w, const Packed2<X>* x) {
  if constexpr (std::is_same_v<W, X> && sizeof(X) == 2) {
    const uint4 a{w[0].bits, w[1].bits, w[2].bits, w[3].bits};
    const uint2 b{x[0].bits, x[1].bits};
    std::is_same_v<X, BFloat16> ? ptx::mma_bfloat16(sums, a, b) : ptx::mma_float16(sums, a, b);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 even = w[2 * half].floats();
      const float2 odd = w[2 * half + 1].floats();
      const float2 token = x[half].floats();
      const auto add = [&](bool w_rest, bool x_rest) {
        ptx::mma_tf32(sums,
                      {tf32_part(even.x, w_rest), tf32_part(odd.x, w_rest),
                       tf32_part(even.y, w_rest), tf32_part(odd.y, w_rest)},
                      {tf32_part(token.x, x_rest), tf32_part(token.y, x_rest)});
      };
      if (sizeof(W) == 4) add(true, false);
      if (sizeof(X) == 4) add(false, true);
      add(false, false);
    }
  }
}

/// Adds each token's values, over `kMmas` times 16 columns, to both of its `sums`. It is an MMA by
/// a matrix of ones, which leaves the sum in the lanes that need it.
template <class W, int kMmas, class X>
__device__ void sum_tokens(float (&sums)[4], const Packed2<X>* x) {
  const Packed2<W> one = pack2<W>(1, 1);
  const Packed2<W> ones[4] = {one, one, one, one};
#pragma unroll
  for (int i = 0; i < kMmas; ++i) mma(sums, ones, x + 2 * i);
}

}  // namespace switchglu::cuda
