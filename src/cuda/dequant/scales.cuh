#pragma once

// From a K-tile's scales and offsets to registers.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "cuda/dequant/codes.cuh"
#include "cuda/params.h"
#include "formats/codec.h"

namespace switchglu::cuda {

template <class X, class... Types>
constexpr DType usual_scale_type(TypeList<Types...> /*types*/) {
  constexpr DType kTypes[] = {kDTypeOf<Types>...};
  return sizeof...(Types) == 1 ? kTypes[0] : kDTypeOf<X>;
}

/// Which formats of a codec with zero points a kernel serves: those that store them, the symmetric
/// ones, or both.
enum class ZeroPoints : std::uint8_t { kStored, kSymmetric, kEither };

/// All that a GEMM kernel is compiled for: a codec, and X, the type of the activations that it
/// writes. Those that it reads are of X's type too, or else E4M3.
///
/// A `GroupSize` other than 0 also fixes the scales' size, and mostly their type. That makes a
/// K-tile's layout constant, and the main loop a third shorter. With 0, the kernel serves every
/// format of the codec.
template <class CodecType, class XType, int GroupSize, class InputType = XType,
          ZeroPoints Served = ZeroPoints::kEither>
struct GemmConfig {
  using Codec = CodecType;
  using X = XType;
  using Input = InputType;
  static constexpr int kGroupSize = GroupSize;
  static constexpr int kBits = Codec::Code::kBits;
  /// A lane has so many words of a subtile's element codes.
  static constexpr int kWords = Codec::Element::kBits;
  using Converter = CodeConverter<typename Codec::Element, X>;
  static constexpr int kTileK = tile_k(kBits);
  static constexpr bool kIsFp8 = std::is_same_v<Input, E4M3>;
  static constexpr bool kIsSymmetric = Served == ZeroPoints::kSymmetric;
  /// Whether the kernel may meet stored zero points.
  static constexpr bool kLoadsZeroPoints = Codec::kHasZeroPoints && !kIsSymmetric;

  static constexpr bool kHasExactFp8 =
      kIsFp8 && has_exact_fp8(kBits, GroupSize, Codec::kHasZeroPoints);

  static constexpr bool kIsSpecialized = GroupSize != 0 || !Codec::kIsScaled;
  static constexpr bool kNarrowsScales = kIsSpecialized && Codec::ScaleTypes::kSize > 1;
  /// A kernel that converts its scales anyway takes either 16-bit type.
  static constexpr bool kTakesEitherHalf = kNarrowsScales && (Codec::kHasZeroPoints || kIsFp8);
  using ScaleTypes = std::conditional_t<
      kTakesEitherHalf, TypeList<BFloat16, Float16>,
      std::conditional_t<kNarrowsScales, TypeList<X>, typename Codec::ScaleTypes>>;

  /// The type of the usual scales, or of unscaled weights themselves.
  static constexpr DType kMagnitudeType = [] {
    if constexpr (Codec::kHasSuperBlocks) {
      return DType::kFloat32;  // A sub-block's scale is the product of two.
    } else if constexpr (Codec::kIsScaled) {
      return usual_scale_type<X>(typename Codec::ScaleTypes{});
    } else {
      return kDTypeOf<typename Codec::Code::Type>;
    }
  }();

  /// A *scale step* is this many columns, after which the scales are applied.
  static constexpr int kScaleK = Codec::kHasSuperBlocks ? Codec::kSuperBlock.sub_block
                                                        : scale_step(Codec::kGroupSizes, GroupSize);

  /// Returns the layout of a K-tile, with as many constants in it as the kernel has.
  SWITCHGLU_INLINE static KTileLayout k_tile(const Layout& layout) {
    if constexpr (Codec::kHasSuperBlocks) {
      constexpr KTileLayout kSuperBlocks = KTileLayout::of_super_blocks(kBits, Codec::kSuperBlock);
      return kSuperBlocks;
    }
    constexpr DType kOffsetType = kLoadsZeroPoints ? DType::kUInt8 : kMagnitudeType;
    constexpr KTileLayout kFixed(
        kBits, GroupSize, kMagnitudeType,
        Codec::kHasOffsets && !kIsSymmetric ? std::optional(kOffsetType) : std::nullopt);
    KTileLayout k_tile = kIsSpecialized ? kFixed : layout.k_tile;
    if constexpr (kTakesEitherHalf) k_tile.scale_type = layout.k_tile.scale_type;
    if constexpr (kTakesEitherHalf && Served == ZeroPoints::kEither)
      k_tile.offset_type = layout.k_tile.offset_type;
    if constexpr (kLoadsZeroPoints && Served == ZeroPoints::kEither) {
      k_tile.codes_start = layout.k_tile.codes_start;
      k_tile.bytes = layout.k_tile.bytes;
    }
    return k_tile;
  }
};

template <class Codec, class X, int... kGroupSizes>
using ConfigsFor = std::tuple<GemmConfig<Codec, X, kGroupSizes>...>;

template <class Codec, class X>
constexpr auto gemm_configs() {
  if constexpr (Codec::kGroupSizes.size() == 1 && Codec::ScaleTypes::kSize == 1) {
    return ConfigsFor<Codec, X, Codec::kGroupSizes.front()>{};
  } else if constexpr (Codec::kGroupSizes.size() <= 1 || sizeof(X) == 4) {
    return ConfigsFor<Codec, X, 0>{};
  } else if constexpr (Codec::kHasZeroPoints) {
    return ConfigsFor<Codec, X, 32, 64, 128>{};
  } else if constexpr (Codec::Code::kBits == 4) {
    return ConfigsFor<Codec, X, 0, 32, 64, 128>{};
  } else {
    return ConfigsFor<Codec, X, 0, 64, 128>{};
  }
}

/// A tuple of a codec's configurations, one for each result of `specialized_group_size`.
template <class Codec, class X>
using GemmConfigs = decltype(gemm_configs<Codec, X>());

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
  Values offsets = {};
  std::uint32_t zero_points[kNTiles][kSteps];  ///< the even row's in the low half

  __device__ ScaleFragment(const KTileLayout& k_tile, std::uint32_t k_tiles, int n_tile_stride,
                           int first_step)
    requires Codec::kHasSuperBlocks
  {
    constexpr SuperBlock kBlock = Codec::kSuperBlock;
    const int pair = lane_index() / 4;
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      const uint2* both =
          ptx::shared<uint2>(k_tiles + n_tile * n_tile_stride) + pair * kBlock.words;
      SuperBlock::Header<std::uint32_t> headers[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBlock.words; ++i) {
        const uint2 words = both[i / 2];
        headers[i / kBlock.words][i % kBlock.words] = i % 2 == 0 ? words.x : words.y;
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const ScaleAndOffset a = kBlock.expand(headers[0], first_step + step);
        const ScaleAndOffset b = kBlock.expand(headers[1], first_step + step);
        scales[n_tile][step] = {a.scale, b.scale};
        offsets[n_tile][step] = {a.offset, b.offset};
      }
    }
  }

  __device__ ScaleFragment(const KTileLayout& k_tile, std::uint32_t k_tiles, int n_tile_stride,
                           int first_step)
    requires(!Codec::kHasSuperBlocks)
  {
    const int shift = k_tile.group_shift - std::countr_zero(unsigned{Config::kScaleK});
    const int first_row = lane_index() / 4 * 2;
    const auto load = [&](Values& values, int at, DType dtype) {
      if constexpr (Codec::kIsScaled) {
        visit_scale_type(typename Config::ScaleTypes{}, dtype, [&]<class T>(T) {
#pragma unroll
          for (int i = 0; i < kNTiles * kSteps; ++i) {
            const int group = (first_step + i % kSteps) >> shift;
            const int in_k_tile = at + (group * kTileN + first_row) * sizeof(T);
            values[i / kSteps][i % kSteps] =
                convert(load_scales<T, X>(k_tiles + i / kSteps * n_tile_stride + in_k_tile));
          }
        });
      }
    };
    load(scales, 0, k_tile.scale_type);
    if constexpr (Config::kLoadsZeroPoints) {
#pragma unroll
      for (int i = 0; i < kNTiles * kSteps; ++i) {
        const int group = (first_step + i % kSteps) >> shift;
        const int in_k_tile = k_tile.offsets_start + group / 2 * kTileN + first_row;
        const std::uint32_t both =
            k_tile.has_zero_points()
                ? *ptx::shared<std::uint16_t>(k_tiles + i / kSteps * n_tile_stride + in_k_tile)
                : kSymmetricZeroPoint * 0x1111;
        zero_points[i / kSteps][i % kSteps] =
            __byte_perm(both, 0, 0x4140) >> group % 2 * 4 & in_both_halves(15);
      }
    } else if constexpr (Codec::kHasOffsets && !Config::kIsSymmetric) {
      load(offsets, k_tile.offsets_start, k_tile.offset_type);
    }
  }

  __device__ float scale(int n_tile, int step, bool odd) const {
    if constexpr (!Codec::kIsScaled) return 1;
    return odd ? scales[n_tile][step].y : scales[n_tile][step].x;
  }

  /// Returns the offset of a row's codes as `Converter` leaves them, with its magic bias.
  template <class Converter>
  __device__ float offset(int n_tile, int step, bool odd) const {
    static_assert(Codec::kHasOffsets || Converter::magic_bias(false) == 0,
                  "an offset cancels the magic bias");
    const float magic = Converter::magic_bias(odd);
    if constexpr (Codec::kHasZeroPoints) {
      // The zero point goes into the mantissa of a power of two too, which is mostly the same one.
      constexpr unsigned kBase = std::max(Converter::magic_bias(false), 16.0F);
      constexpr int kPlace = 23 - std::countr_zero(kBase);
      const std::uint32_t both = zero_points[n_tile][step];
      const float biased =
          float_from_bits((odd ? both >> 16 : both) << kPlace | bits_of(float{kBase}));
      return -(biased - (kBase - magic)) * scale(n_tile, step, odd);
    } else if constexpr (Codec::kHasOffsets) {
      return fmaf(-magic, scale(n_tile, step, odd),
                  odd ? offsets[n_tile][step].y : offsets[n_tile][step].x);
    } else {
      return 0;
    }
  }

  /// Adds one scale step of one row to `sum`, given the sums of its converted codes times x, and of
  /// x.
  __device__ void scale_into(float& sum, int n_tile, int step, bool odd, float dot,
                             float x_sum) const {
    using Converter = typename Config::Converter;
    if constexpr (Codec::kHasOffsets) sum = fmaf(offset<Converter>(n_tile, step, odd), x_sum, sum);
    sum = fmaf(scale(n_tile, step, odd), dot, sum);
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
