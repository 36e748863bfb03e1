#pragma once

// From codes to whole weights, rounded to the activations' 16-bit type. Only prefill does this:
// with many tokens it is cheaper to scale each weight once than each group's sum for every token.

#include <cstdint>
#include <type_traits>

#include "cuda/decode.cuh"
#include "formats/codec_list.h"

namespace switchglu::cuda {

/// Serves one row within one group. A fixed variant's scales are exact in X, so it can work in X.
template <class V>
class Dequantizer {
  using Codec = typename V::Codec;
  using X = typename V::X;
  using Code = typename Codec::Code;
  using Decode = Decoder<Code, X>;
  using Bits = Half<X>;
  /// Counted from the middle code, a weight is not the small difference of two rounded terms.
  static constexpr float kMiddle =
      Code::kFamily == CodeFamily::kUnsigned ? 1 << (Code::kBits - 1) : 0;
  static constexpr float kZero = Decode::kExcess + kMiddle;

 public:
  __device__ Dequantizer(float scale, float offset)
      : scale_(kIsScaled<Codec> ? scale : 1),
        offset_(Codec::kHasOffsets ? fmaf(kMiddle, scale, offset) : 0) {}

  __device__ std::uint32_t couple(const std::uint32_t* words, int index) const {
    auto code = Decode::couple(words, index);
    if constexpr (kZero != 0) code = Bits::subtract(code.bits, twice(kZero));
    if constexpr (!V::kIsFixed || !std::is_same_v<typename Decode::Operand, X>) {
      const float2 codes = code.floats();
      return couple_of<X>(fmaf(codes.x, scale_, offset_), fmaf(codes.y, scale_, offset_)).bits;
    } else if constexpr (Codec::kHasOffsets) {
      return Bits::multiply_add(code.bits, twice(scale_), twice(offset_)).bits;
    } else {
      return kIsScaled<Codec> ? Bits::multiply(code.bits, twice(scale_)).bits : code.bits;
    }
  }

 private:
  __device__ static std::uint32_t twice(float value) { return couple_of<X>(value, value).bits; }

  float scale_;
  float offset_;
};

}  // namespace switchglu::cuda
