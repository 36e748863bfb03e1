#pragma once

// From codes to whole weights, rounded to the activations' 16-bit type. Only the prefill
// kernels do this: with many tokens it is cheaper to scale each weight once than to scale each
// group's sum for every token.
//
// A masked code is already a 16-bit float, though a subnormal one: an integer q reads as q / 2^133
// in bfloat16, and as q / 2^24 in float16. So one FMA makes a weight of it, if the scale is as much
// larger. Where a row's scales would then overflow, its weights stay too small by a power of two,
// the *row scale*, which the epilogue applies. The row scale also brings weights of a wider type
// into float16's range.

#include <cstdint>
#include <type_traits>

#include "cuda/dequant/scales.cuh"

namespace switchglu::cuda {

/// Returns the exponent of the row scale that brings a row's weights into float16's range, if X is
/// that type. No weight is more than 2^9 times the largest scale.
template <class X>
__device__ int float16_row_exponent(int row_exponent) {
  return HalfOps<X>::kIsBFloat ? 0 : row_exponent + 9 - kFloat16Exponent;
}

/// Dequantizes a lane's two rows of one N-tile. Packed pairs and `float2`s hold the even row's,
/// then the odd's.
template <class Config>
class Dequantizer {
  using Codec = typename Config::Codec;
  using X = typename Config::X;
  using Code = typename Codec::Element;
  using Converter = typename Config::Converter;
  using Bits = HalfOps<X>;
  static constexpr bool kIsUnsigned = Code::kFamily == CodeFamily::kUnsigned;
  /// Whether the scales, or unscaled weights, are exact in X, so that float32 is not needed.
  static constexpr bool kWorksInX =
      Config::kIsSpecialized &&
      (Config::kMagnitudeType == kDTypeOf<X> || Config::kMagnitudeType == DType::kE4M3 ||
       (Config::kMagnitudeType == DType::kE8M0 && Bits::kIsBFloat));
  static constexpr bool kUsesSubnormals = kWorksInX && Codec::kIsScaled;
  static constexpr int kOddShift = kIsUnsigned ? cuda::kOddShift<Code::kBits> : 0;
  /// float16 has few exponents to lose to the row scale, so there both go as high as a subnormal
  /// reaches.
  static constexpr int kEvenShift =
      kIsUnsigned && !Bits::kIsBFloat ? Bits::kMantissa + 1 - Code::kBits - kOddShift : 0;
  /// float16 cannot hold all that a scale is multiplied by, so this power is a second factor.
  static constexpr int kSecondPower = Bits::kIsBFloat ? 0 : 12;

 public:
  using Scales = std::conditional_t<kWorksInX, Packed2<X>, float2>;

  /// `row_exponents` are the rows' entries of `WeightParts::row_exponents`.
  __device__ explicit Dequantizer(char2 row_exponents) {
    const int even = row_scale_exponent(row_exponents.x);
    const int odd = row_scale_exponent(row_exponents.y);
    row_scales_ = {exp2_of(even), exp2_of(odd)};
    if constexpr (kUsesSubnormals) {
      constexpr int kUp = Converter::kExponentBiasGap - kEvenShift - kSecondPower;
      scale_factors_ = pack2<X>(exp2_of(kUp - even), exp2_of(kUp - odd - kOddShift));
      offset_factors_ = pack2<X>(exp2_of(-even), exp2_of(-odd));
    } else if constexpr (!kWorksInX) {
      scale_factors_ = offset_factors_ = {exp2_of(-even), exp2_of(-odd)};
    }
  }

  __device__ float2 row_scales() const { return row_scales_; }

  /// Returns the A fragment of MMA number `mma` of `words`. `all` is their
  /// `ScaleFragment`.
  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    const int step = mma * 16 / Config::kScaleK;
    const Group group = group_of(all.scales[n_tile][step], all.offsets[n_tile][step]);
    return {pair(group, words, 4 * mma), pair(group, words, 4 * mma + 1),
            pair(group, words, 4 * mma + 2), pair(group, words, 4 * mma + 3)};
  }

 private:
  /// What a code is multiplied by and added to, within one group.
  struct Group {
    Scales scales, offsets;
  };

  __device__ Group group_of(Scales scales, Scales offsets) const {
    if constexpr (kUsesSubnormals) {
      scales = Bits::multiply(scales.bits, scale_factors_.bits);
      if (kSecondPower != 0) scales = Bits::multiply(scales.bits, Bits::power_of_two(kSecondPower));
      if (Codec::kHasOffsets) offsets = Bits::multiply(offsets.bits, offset_factors_.bits);
    } else if constexpr (!kWorksInX) {
      scales = Codec::kIsScaled ? times(scales, scale_factors_) : scale_factors_;
      offsets = Codec::kHasOffsets ? times(offsets, offset_factors_) : float2{};
      if constexpr (Converter::magic_bias(false) != 0) {
        offsets = {fmaf(-Converter::magic_bias(false), scales.x, offsets.x),
                   fmaf(-Converter::magic_bias(true), scales.y, offsets.y)};
      }
    }
    return {scales, offsets};
  }

  __device__ static int row_scale_exponent(int exponent) {
    if constexpr (kUsesSubnormals) {
      // This is the least that keeps both the row's largest scale and its factor finite.
      constexpr int kFits = Converter::kExponentBiasGap - kEvenShift - Bits::kExponentBias;
      return max(exponent + kFits - 1, std::max(kFits - kSecondPower, 0));
    } else {
      return kWorksInX ? 0 : float16_row_exponent<X>(exponent);
    }
  }

  __device__ static std::uint32_t pair(const Group& group, const std::uint32_t* words, int index) {
    const bool odd = index % 2 != 0;
    if constexpr (!kWorksInX) {
      const float2 codes = Converter::pair(words, index).floats();
      const float scale = odd ? group.scales.y : group.scales.x;
      const float offset = odd ? group.offsets.y : group.offsets.x;
      return pack2<X>(fmaf(codes.x, scale, offset), fmaf(codes.y, scale, offset)).bits;
    } else if constexpr (!kUsesSubnormals) {
      return Converter::pair(words, index).bits;
    } else if constexpr (kIsUnsigned) {
      const std::uint32_t code = subnormal_codes<Code::kBits>(words, index, kEvenShift);
      return Bits::multiply_add(code, Bits::broadcast(group.scales, odd),
                                Bits::broadcast(group.offsets, odd))
          .bits;
    } else {
      return Bits::multiply(Converter::subnormal_pair(words, index),
                            Bits::broadcast(group.scales, odd))
          .bits;
    }
  }

  float2 row_scales_;
  Scales scale_factors_{};
  Scales offset_factors_{};
};

/// Dequantizes 4-bit codes with zero points, as (code - zero point) * scale. Scale * zero point
/// would not fit 16 bits, but the difference is exact. A scale of the other 16-bit type is rounded
/// to X.
template <class Config>
class ZeroPointDequantizer {
  using X = typename Config::X;
  using Bits = HalfOps<X>;
  static constexpr int kTooSmall = ZeroPointSubtracter<X>::kTooSmall;

 public:
  using Scales = float2;

  __device__ explicit ZeroPointDequantizer(char2 row_exponents) {
    // In float16 a row's largest scale goes to the top of the range.
    const int even = Bits::kIsBFloat ? 0 : row_exponents.x - kFloat16Exponent;
    const int odd = Bits::kIsBFloat ? 0 : row_exponents.y - kFloat16Exponent;
    factors_ = {exp2_of(-even), exp2_of(-odd)};
    row_scales_ = {exp2_of(even + kTooSmall), exp2_of(odd + kTooSmall)};
  }

  __device__ float2 row_scales() const { return row_scales_; }

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    const int step = mma * 16 / Config::kScaleK;
    const float2 floats = times(all.scales[n_tile][step], factors_);
    const Packed2<X> scales = pack2<X>(floats.x, floats.y);
    const ZeroPointSubtracter<X> differences(all.zero_points[n_tile][step]);
    const auto pair = [&](int index) {
      return Bits::multiply(differences.pair(words, index).bits, Bits::broadcast(scales, index % 2))
          .bits;
    };
    return {pair(4 * mma), pair(4 * mma + 1), pair(4 * mma + 2), pair(4 * mma + 3)};
  }

 private:
  float2 factors_;
  float2 row_scales_;
};

/// Dequantizes ggml's super-blocks and tables, whose scales are rounded to X. A code is first taken
/// from the middle of its range, which is exact. The rounding of a scale and of a minimum then
/// stays as small beside the weights as their own.
template <class Config>
class CenteredDequantizer {
  using X = typename Config::X;
  using Bits = HalfOps<X>;
  using Code = typename Config::Codec::Element;
  using Converter = typename Config::Converter;
  static constexpr SuperBlock kBlock = Config::Codec::kSuperBlock;
  static constexpr bool kHasMinimums = kBlock.has_minimums;
  static constexpr float kMiddle = kHasMinimums ? 1 << (Code::kBits - 1) : kBlock.middle;

 public:
  using Scales = float2;

  __device__ explicit CenteredDequantizer(char2 row_exponents) {
    const int even = float16_row_exponent<X>(row_exponents.x);
    const int odd = float16_row_exponent<X>(row_exponents.y);
    factors_ = {exp2_of(-even), exp2_of(-odd)};
    row_scales_ = {exp2_of(even), exp2_of(odd)};
  }

  __device__ float2 row_scales() const { return row_scales_; }

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    const int step = mma * 16 / Config::kScaleK;
    const float2 scales = times(all.scales[n_tile][step], factors_);
    const float2 offsets = times(all.offsets[n_tile][step], factors_);
    const Packed2<X> rounded = pack2<X>(scales.x, scales.y);
    const Packed2<X> middles =
        pack2<X>(fmaf(kMiddle, scales.x, offsets.x), fmaf(kMiddle, scales.y, offsets.y));
    const auto pair = [&](int index) {
      const bool odd = index % 2 != 0;
      std::uint32_t code = Converter::pair(words, index).bits;
      if constexpr (kMiddle != 0) {
        const float middle = Converter::magic_bias(odd) + kMiddle;
        code = Bits::subtract(code, pack2<X>(middle, middle).bits).bits;
      }
      const std::uint32_t scale = Bits::broadcast(rounded, odd);
      return kHasMinimums ? Bits::multiply_add(code, scale, Bits::broadcast(middles, odd)).bits
                          : Bits::multiply(code, scale).bits;
    };
    return {pair(4 * mma), pair(4 * mma + 1), pair(4 * mma + 2), pair(4 * mma + 3)};
  }

 private:
  float2 factors_;
  float2 row_scales_;
};

/// Takes a lane's two rows' scales, in float32, as high as X reaches, for subnormal codes that are
/// too small by 2^`kGap`. A scale that `kMayRoundUp` stays a binade lower.
template <class X, int kGap, bool kMayRoundUp>
class RaisedScales {
  using Bits = HalfOps<X>;

 public:
  __device__ explicit RaisedScales(char2 row_exponents) {
    const int even = power(row_exponents.x);
    const int odd = power(row_exponents.y);
    factors_ = {exp2_of(even), exp2_of(odd)};
    row_scales_ = {exp2_of(kGap - even), exp2_of(kGap - odd)};
  }

  __device__ float2 row_scales() const { return row_scales_; }

 protected:
  __device__ float2 raise(float2 scales) const { return times(scales, factors_); }

 private:
  /// The factor has to be finite itself.
  __device__ static int power(int row_exponent) {
    return min(Bits::kExponentBias + !kMayRoundUp - row_exponent, 127);
  }

  float2 factors_;
  float2 row_scales_;
};

/// float16 has few exponents to lose to the row scale, so there a 4-bit code goes as high as a
/// subnormal reaches.
template <class X>
inline constexpr int kEvenNibbleShift = HalfOps<X>::kIsBFloat ? 0 : 3;

/// Dequantizes symmetric 4-bit codes in one FMA, since X holds 8 times a scale exactly. A scale of
/// the other 16-bit type is rounded to X.
template <class Config, class X = typename Config::X,
          int kGap = CodeConverter<typename Config::Codec::Code, X>::kExponentBiasGap -
                     kEvenNibbleShift<X>>
class SymmetricDequantizer : public RaisedScales<X, kGap, HalfOps<X>::kIsBFloat> {
  using Bits = HalfOps<X>;
  static constexpr std::uint32_t kOneAndSixteenth =
      (Bits::power_of_two(0) & 0xFFFF) | Bits::power_of_two(-4) << 16;

 public:
  using Scales = float2;
  using SymmetricDequantizer::RaisedScales::RaisedScales;

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    const float2 raised = this->raise(all.scales[n_tile][mma * 16 / Config::kScaleK]);
    const Packed2<X> both = pack2<X>(raised.x, raised.y);
    const Packed2<X> scales = Bits::multiply(both.bits, kOneAndSixteenth);
    // The zero point is a subnormal, like a code.
    const Packed2<X> offsets = Bits::multiply(
        both.bits, in_both_halves(0x8000 | kSymmetricZeroPoint << kEvenNibbleShift<X>));
    const auto pair = [&](int index) {
      const std::uint32_t code = subnormal_codes<4>(words, index, kEvenNibbleShift<X>);
      return Bits::multiply_add(code, Bits::broadcast(scales, index % 2),
                                Bits::broadcast(offsets, index % 2))
          .bits;
    };
    return {pair(4 * mma), pair(4 * mma + 1), pair(4 * mma + 2), pair(4 * mma + 3)};
  }
};

/// Dequantizes E4M3 codes under float32 scales. It splits a scale into a head and a rest of type X,
/// which takes two operations for each packed pair, where float32 would take six.
template <class Config, class X = typename Config::X,
          class Converter = CodeConverter<typename Config::Codec::Code, X>>
class SplitScaleDequantizer : public RaisedScales<X, Converter::kExponentBiasGap, true> {
  using Bits = HalfOps<X>;

 public:
  using Scales = float2;
  using SplitScaleDequantizer::RaisedScales::RaisedScales;

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    const float2 raised = this->raise(all.scales[n_tile][mma * 16 / Config::kScaleK]);
    const Packed2<X> head = pack2<X>(raised.x, raised.y);
    const Packed2<X> rest = pack2<X>(raised.x - head.floats().x, raised.y - head.floats().y);
    const auto pair = [&](int index) {
      const std::uint32_t code = Converter::subnormal_pair(words, index);
      const Packed2<X> small = Bits::multiply(code, Bits::broadcast(rest, index % 2));
      return Bits::multiply_add(code, Bits::broadcast(head, index % 2), small.bits).bits;
    };
    return {pair(4 * mma), pair(4 * mma + 1), pair(4 * mma + 2), pair(4 * mma + 3)};
  }
};

}  // namespace switchglu::cuda
