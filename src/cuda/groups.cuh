#pragma once

#include <bit>
#include <cstdint>

#include "cuda/decode.cuh"
#include "formats/codec_list.h"

namespace switchglu::cuda {

template <class T>
__device__ float2 load_scales(std::uint32_t address) {
  return ptx::shared<Couple<T>>(address)->floats();
}

// No scale is NaN, since loading refuses them, so a byte's fields need only move.

template <>
__device__ inline float2 load_scales<E8M0>(std::uint32_t address) {
  const std::uint32_t both = *ptx::shared<std::uint16_t>(address);
  const auto power = [](std::uint32_t bits) {
    return fmaxf(float_from_bits(bits & kInfinityBits), 0x1p-127F);
  };
  return {power(both << 23), power(both << 15)};
}

template <>
__device__ inline float2 load_scales<E4M3>(std::uint32_t address) {
  const std::uint32_t word = __byte_perm(*ptx::shared<std::uint16_t>(address), 0, 0x4140);
  return Decoder<E4M3Code, Float16>::couple(&word, 0).floats();
}

/// The scales and offsets of this lane's two rows, for `kSteps` steps of `kStrips` slabs in shared
/// memory. Their types are run-time values, so all are loaded under one branch.
template <class V, int kStrips, int kSteps>
struct Groups {
  using Codec = typename V::Codec;
  using Values = float2[kStrips][kSteps];

  Values scales;
  Values offsets;

  __device__ Groups(const Slab& slab, std::uint32_t slabs, int strip_pitch, int first_step) {
    const auto load = [&]<class Types>(Types types, Values& values, int at, DType dtype) {
      const int shift = slab.group_shift - std::countr_zero(unsigned{V::kStep});
      const int first_row = threadIdx.x % kWarpSize / 4 * 2;
      visit_scale_type(types, dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < kStrips * kSteps; ++i) {
          const int group = (first_step + i % kSteps) >> shift;
          const int in_slab = at + (group * kStripRows + first_row) * sizeof(T);
          values[i / kSteps][i % kSteps] =
              load_scales<T>(slabs + i / kSteps * strip_pitch + in_slab);
        }
      });
    };
    constexpr typename Codec::ScaleTypes kTypes;
    if constexpr (kIsScaled<Codec>) load(kTypes, scales, 0, slab.scale_type);
    if constexpr (Codec::kHasOffsets) load(kTypes, offsets, slab.offsets_at, slab.offset_type);
  }
};

}  // namespace switchglu::cuda
