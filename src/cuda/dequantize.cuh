#pragma once

// From codes to whole weights, rounded once to the activations' 16-bit type. Only prefill does
// this: with many tokens it is cheaper to scale each weight once than each group's sum for every
// token.
//
// A masked code is already a 16-bit number, though a tiny one: an integer q reads as the subnormal
// q / 2^133 in bfloat16, and as q / 2^24 in float16. So one multiply-add makes a weight of it, if
// the scale is as much larger. Where a row's scales could not be, its weights stay too small by a
// power of two, its *gain*, which the epilogue makes up. The same gain brings weights of a
// wider type into float16's range.

#include <cstdint>
#include <type_traits>

#include "cuda/groups.cuh"

namespace switchglu::cuda {

/// Serves a lane's two rows of one strip. Couples and `float2`s hold the even row's, then the
/// odd's.
template <class V>
class Dequantizer {
  using Codec = typename V::Codec;
  using X = typename V::X;
  using Code = typename Codec::Code;
  using Decode = Decoder<Code, X>;
  using Bits = Half<X>;
  static constexpr bool kIsUnsigned = Code::kFamily == CodeFamily::kUnsigned;
  /// Where the scales, or unscaled weights, are exact in X, so that it need not work in float32.
  static constexpr bool kWorksInX =
      V::kIsFixed && (V::kMagnitudeType == kDTypeOf<X> || V::kMagnitudeType == DType::kE4M3 ||
                      (V::kMagnitudeType == DType::kE8M0 && Bits::kIsBFloat));
  static constexpr bool kIsTiny = kWorksInX && kIsScaled<Codec>;
  /// An odd row's narrow integer stays this far above the even row's, so that they share a shift.
  static constexpr int kOddPlace = kIsUnsigned && Code::kBits <= 4 ? Code::kBits : 0;
  /// float16 has few exponents to lose to the gain, so there both go as high as a subnormal
  /// reaches.
  static constexpr int kEvenPlace =
      kIsUnsigned && !Bits::kIsBFloat ? Bits::kMantissa + 1 - Code::kBits - kOddPlace : 0;
  /// float16 cannot hold all that a scale is multiplied by, so this power is a second factor.
  static constexpr int kSecondPower = Bits::kIsBFloat ? 0 : 12;

 public:
  using Scales = std::conditional_t<kWorksInX, Couple<X>, float2>;

  /// What a code is multiplied by and added to, within one group.
  struct Group {
    Scales scales, offsets;
  };

  /// `ranges` are the rows' entries of `Matrix::ranges`.
  __device__ explicit Dequantizer(char2 ranges) {
    const int even = gain_power(ranges.x);
    const int odd = gain_power(ranges.y);
    gains_ = {exp2_of(even), exp2_of(odd)};
    if constexpr (kIsTiny) {
      constexpr int kUp = Decode::kShortfall - kEvenPlace - kSecondPower;
      scale_factors_ = couple_of<X>(exp2_of(kUp - even), exp2_of(kUp - odd - kOddPlace));
      offset_factors_ = couple_of<X>(exp2_of(-even), exp2_of(-odd));
    } else if constexpr (!kWorksInX) {
      scale_factors_ = offset_factors_ = {exp2_of(-even), exp2_of(-odd)};
    }
  }

  __device__ float2 gains() const { return gains_; }

  __device__ Group group(Scales scales, Scales offsets) const {
    if constexpr (kIsTiny) {
      scales = Bits::multiply(scales.bits, scale_factors_.bits);
      if (kSecondPower != 0) scales = Bits::multiply(scales.bits, Bits::power_of_two(kSecondPower));
      if (Codec::kHasOffsets) offsets = Bits::multiply(offsets.bits, offset_factors_.bits);
    } else if constexpr (!kWorksInX) {
      scales = kIsScaled<Codec> ? times(scales, scale_factors_) : scale_factors_;
      offsets = Codec::kHasOffsets ? times(offsets, offset_factors_) : float2{};
      if constexpr (Decode::excess(false) != 0) {
        offsets = {fmaf(-Decode::excess(false), scales.x, offsets.x),
                   fmaf(-Decode::excess(true), scales.y, offsets.y)};
      }
    }
    return {scales, offsets};
  }

  /// The weights of a tile's MMA number `mma`.
  __device__ static uint4 operand(const Group& group, const std::uint32_t* words, int mma) {
    return {couple(group, words, 4 * mma), couple(group, words, 4 * mma + 1),
            couple(group, words, 4 * mma + 2), couple(group, words, 4 * mma + 3)};
  }

 private:
  __device__ static int gain_power(int range) {
    if constexpr (kIsTiny) {
      // The least that keeps both the row's largest scale and its factor finite.
      constexpr int kFits = Decode::kShortfall - kEvenPlace - Bits::kExponentBias;
      return max(range + kFits - 1, std::max(kFits - kSecondPower, 0));
    } else {
      // No weight is more than 2^9 times the largest scale.
      return Bits::kIsBFloat || kWorksInX ? 0 : range + 9 - kFloat16Exponent;
    }
  }

  __device__ static std::uint32_t couple(const Group& group, const std::uint32_t* words,
                                         int index) {
    const bool odd = index % 2 != 0;
    if constexpr (!kWorksInX) {
      const float2 codes = Decode::couple(words, index).floats();
      const float scale = odd ? group.scales.y : group.scales.x;
      const float offset = odd ? group.offsets.y : group.offsets.x;
      return couple_of<X>(fmaf(codes.x, scale, offset), fmaf(codes.y, scale, offset)).bits;
    } else if constexpr (!kIsTiny) {
      return Decode::couple(words, index).bits;
    } else if constexpr (kIsUnsigned) {
      const int place = kEvenPlace + odd * kOddPlace;
      const std::uint32_t code = extract(words, index * Code::kBits, Code::kBits, place) &
                                 in_both_halves(low_bits(Code::kBits) << place);
      return Bits::multiply_add(code, Bits::twice(group.scales, odd),
                                Bits::twice(group.offsets, odd))
          .bits;
    } else {
      return Bits::multiply(Decode::tiny_couple(words, index), Bits::twice(group.scales, odd)).bits;
    }
  }

  float2 gains_;
  Scales scale_factors_{};
  Scales offset_factors_{};
};

}  // namespace switchglu::cuda
