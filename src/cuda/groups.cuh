#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/decode.cuh"
#include "formats/codec_list.h"

namespace switchglu::cuda {

/// Two scales of type T, exactly. No scale is NaN, since loading refuses them, so a byte's fields
/// need only move. They go to X's type where that will do.
template <class T, class X>
__device__ auto load_scales(std::uint32_t address) {
  if constexpr (sizeof(T) > 1) {
    return *ptx::shared<Couple<T>>(address);
  } else {
    const std::uint32_t bytes = __byte_perm(*ptx::shared<std::uint16_t>(address), 0, 0x4140);
    if constexpr (std::is_same_v<T, E8M0>) {
      constexpr std::uint32_t kSmallest = in_both_halves(0x40);  // 2^-127 is subnormal
      return Half<BFloat16>::larger_magnitude(bytes << Half<BFloat16>::kMantissa, kSmallest);
    } else {
      return Decoder<E4M3Code, X>::couple(&bytes, 0);
    }
  }
}

/// The scales and offsets of this lane's two rows, as `float2` or `Couple<X>`, for `kSteps` steps
/// of `kStrips` slabs in shared memory. Their types are run-time values, so all are loaded under
/// one branch.
template <class V, class Value, int kStrips, int kSteps>
struct Groups {
  using Codec = typename V::Codec;
  using X = typename V::X;
  using Values = Value[kStrips][kSteps];

  Values scales;
  Values offsets;

  __device__ Groups(const Slab& slab, std::uint32_t slabs, int strip_pitch, int first_step) {
    const auto load = [&](auto types, Values& values, int at, DType dtype) {
      const int shift = slab.group_shift - std::countr_zero(unsigned{V::kStep});
      const int first_row = lane_index() / 4 * 2;
      visit_scale_type(types, dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < kStrips * kSteps; ++i) {
          const int group = (first_step + i % kSteps) >> shift;
          const int in_slab = at + (group * kStripRows + first_row) * sizeof(T);
          values[i / kSteps][i % kSteps] =
              convert(load_scales<T, X>(slabs + i / kSteps * strip_pitch + in_slab));
        }
      });
    };
    // Where a fixed variant had a choice, its scales are of X's type.
    using Types = typename Codec::ScaleTypes;
    constexpr std::conditional_t<V::kIsFixed && (Types::kSize > 1), TypeList<X>, Types> kTypes;
    if constexpr (kIsScaled<Codec>) load(kTypes, scales, 0, slab.scale_type);
    if constexpr (Codec::kHasOffsets) load(kTypes, offsets, slab.offsets_at, slab.offset_type);
  }

  /// Adds one step of one row to `sum`, given the sums of its decoded codes times x, and of x.
  __device__ void scale_into(float& sum, int strip, int step, bool odd, float dot,
                             float x_sum) const {
    using Decode = Decoder<typename Codec::Code, X>;
    static_assert(Codec::kHasOffsets || Decode::excess(false) == 0,
                  "an offset takes the excess away");
    const auto of_row = [&](const Values& values) {
      return odd ? values[strip][step].y : values[strip][step].x;
    };
    const float scale = kIsScaled<Codec> ? of_row(scales) : 1;
    if constexpr (Codec::kHasOffsets)
      sum = fmaf(fmaf(-Decode::excess(odd), scale, of_row(offsets)), x_sum, sum);
    sum = fmaf(scale, dot, sum);
  }

 private:
  template <class T>
  __device__ static Value convert(Couple<T> both) {
    if constexpr (std::is_same_v<Value, float2>) {
      return both.floats();
    } else {
      return both;
    }
  }
};

}  // namespace switchglu::cuda
