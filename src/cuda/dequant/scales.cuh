#pragma once

// From a K-tile's scales and offsets to registers.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/dequant/codes.cuh"
#include "formats/codec.h"

namespace switchglu::cuda {

template <class X, class... Types>
constexpr DType usual_scale_type(TypeList<Types...> /*types*/) {
  constexpr DType kTypes[] = {kDTypeOf<Types>...};
  return sizeof...(Types) == 1 ? kTypes[0] : kDTypeOf<X>;
}

/// All that a GEMM kernel is compiled for: a codec, and X, the activations' type.
///
/// A `GroupSize` other than 0 also fixes the scales' type, to the activations' where the codec
/// leaves a choice. That makes a K-tile's layout constant, and the main loop a third shorter. With
/// 0, the kernel serves every format of the codec.
template <class CodecType, class XType, int GroupSize>
struct GemmConfig {
  using Codec = CodecType;
  using X = XType;
  static constexpr int kBits = Codec::Code::kBits;
  static constexpr int kTileK = tile_k(kBits);

  static constexpr bool kIsSpecialized = GroupSize != 0 || !Codec::kIsScaled;

  /// The type of the usual scales, or of unscaled weights themselves.
  static constexpr DType kMagnitudeType = [] {
    if constexpr (Codec::kIsScaled) {
      return usual_scale_type<X>(typename Codec::ScaleTypes{});
    } else {
      return kDTypeOf<typename Codec::Code::Type>;
    }
  }();

  /// A *scale step* is this many columns, after which the scales are applied.
  static constexpr int kScaleK = scale_step(Codec::kGroupSizes, GroupSize);

  SWITCHGLU_INLINE static KTileLayout k_tile(const Layout& layout) {
    constexpr KTileLayout kFixed(kBits, GroupSize, kMagnitudeType,
                                 Codec::kHasOffsets ? std::optional(kMagnitudeType) : std::nullopt);
    return kIsSpecialized ? kFixed : layout.k_tile;
  }
};

/// Loads two scales of type T, exactly. No scale is NaN, since loading refuses them, so a byte's
/// fields need only move. They go to X's type where that will do.
template <class T, class X>
__device__ auto load_scales(std::uint32_t address) {
  if constexpr (sizeof(T) > 1) {
    return *ptx::shared<Packed2<T>>(address);
  } else {
    const std::uint32_t bytes = __byte_perm(*ptx::shared<std::uint16_t>(address), 0, 0x4140);
    if constexpr (std::is_same_v<T, E8M0>) {
      constexpr std::uint32_t kSmallest = in_both_halves(0x40);  // 2^-127 is subnormal
      return HalfOps<BFloat16>::larger_magnitude(bytes << HalfOps<BFloat16>::kMantissa, kSmallest);
    } else {
      return CodeConverter<E4M3Code, X>::pair(&bytes, 0);
    }
  }
}

/// The scales and offsets of this lane's two rows, as `float2` or `Packed2<X>`, for `kSteps` scale
/// steps of `kNTiles` K-tiles in shared memory. Their types are run-time values, so all are loaded
/// under one branch.
template <class Config, class Value, int kNTiles, int kSteps>
struct ScaleFragment {
  using Codec = typename Config::Codec;
  using X = typename Config::X;
  using Values = Value[kNTiles][kSteps];

  Values scales;
  Values offsets;

  __device__ ScaleFragment(const KTileLayout& k_tile, std::uint32_t k_tiles, int n_tile_stride,
                           int first_step) {
    const auto load = [&](auto types, Values& values, int at, DType dtype) {
      const int shift = k_tile.group_shift - std::countr_zero(unsigned{Config::kScaleK});
      const int first_row = lane_index() / 4 * 2;
      visit_scale_type(types, dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < kNTiles * kSteps; ++i) {
          const int group = (first_step + i % kSteps) >> shift;
          const int in_k_tile = at + (group * kTileN + first_row) * sizeof(T);
          values[i / kSteps][i % kSteps] =
              convert(load_scales<T, X>(k_tiles + i / kSteps * n_tile_stride + in_k_tile));
        }
      });
    };
    // Where a specialized kernel had a choice, its scales are of X's type.
    using Types = typename Codec::ScaleTypes;
    constexpr std::conditional_t<Config::kIsSpecialized && (Types::kSize > 1), TypeList<X>, Types>
        kTypes;
    if constexpr (Codec::kIsScaled) load(kTypes, scales, 0, k_tile.scale_type);
    if constexpr (Codec::kHasOffsets)
      load(kTypes, offsets, k_tile.offsets_start, k_tile.offset_type);
  }

  /// Adds one scale step of one row to `sum`, given the sums of its converted codes times x, and of
  /// x.
  __device__ void scale_into(float& sum, int n_tile, int step, bool odd, float dot,
                             float x_sum) const {
    using Converter = CodeConverter<typename Codec::Code, X>;
    static_assert(Codec::kHasOffsets || Converter::magic_bias(false) == 0,
                  "an offset cancels the magic bias");
    const auto of_row = [&](const Values& values) {
      return odd ? values[n_tile][step].y : values[n_tile][step].x;
    };
    const float scale = Codec::kIsScaled ? of_row(scales) : 1;
    if constexpr (Codec::kHasOffsets)
      sum = fmaf(fmaf(-Converter::magic_bias(odd), scale, of_row(offsets)), x_sum, sum);
    sum = fmaf(scale, dot, sum);
  }

 private:
  template <class T>
  __device__ static Value convert(Packed2<T> both) {
    if constexpr (std::is_same_v<Value, float2>) {
      return both.floats();
    } else {
      return both;
    }
  }
};

}  // namespace switchglu::cuda
