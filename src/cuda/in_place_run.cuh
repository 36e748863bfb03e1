#pragma once

// What the two kernels on MLX's layout share. Their arithmetic is that of slab_product.cuh, so no
// weight is rounded.
//
// An MMA does not care in which order it meets the columns. So a lane takes a *run* of neighbouring
// codes as they lie, pairs its first half with its second as a decoder wants them, and pairs the
// token's values likewise. Four runs make a *step*: 32 columns, or a group if that is shorter.
//
//   run       c0 c1 c2 c3 c4 c5 c6 c7
//   couples   (c0 c4) (c1 c5) (c2 c6) (c3 c7)

#include "cuda/decode.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/in_place.h"

namespace switchglu::cuda {

template <class Codec, class X>
struct Run {
  using Decode = Decoder<typename Codec::Code, X, false>;
  using W = typename Decode::Operand;
  static constexpr int kBits = Codec::Code::kBits;
  static constexpr int kStep = std::min(Codec::kGroupSizes.front(), kInPlaceStep);
  static constexpr int kColumns = kStep / 4;
  static constexpr int kCouples = kColumns / 2;
  static constexpr int kBytes = kColumns * kBits / 8;

  /// Two rows' couples, in turns.
  using Weights = Couple<W>[2 * kCouples];

  /// A token's values, as they lie.
  struct alignas(std::min<int>(kColumns * sizeof(X), 16)) Values {
    Couple<X> neighbours[kCouples];
  };

  /// The run is in the low bits of `codes`.
  __device__ static void decode(Weights& weights, int row, std::uint64_t codes) {
    const auto left = static_cast<std::uint32_t>(codes);
    const auto right = static_cast<std::uint32_t>(codes >> kCouples * kBits);
    const std::uint32_t streams[] = {kBytes == 4 ? left : __byte_perm(left, right, 0x5410),
                                     __byte_perm(left, right, 0x7632)};
#pragma unroll
    for (int i = 0; i < kCouples; ++i) {
      // Each goes through as a first couple, so that all have the same excess.
      const std::uint32_t both = extract(streams, i * kBits, kBits, 0);
      weights[2 * i + row] = Decode::couple(&both, 0);
    }
  }

  __device__ static void multiply(float (&dots)[4], float (&x_sums)[4], const Weights& weights,
                                  const Values& values) {
    Couple<X> x[kCouples];
#pragma unroll
    for (int i = 0; i < kCouples; ++i) {
      const Couple<X> a = values.neighbours[i / 2];
      const Couple<X> b = values.neighbours[(kCouples + i) / 2];
      if constexpr (sizeof(X) == 2) {
        x[i] = {__byte_perm(a.bits, b.bits, i % 2 == 0 ? 0x5410 : 0x7632)};
      } else {
        x[i] = i % 2 == 0 ? Couple<X>{a.left, b.left} : Couple<X>{a.right, b.right};
      }
    }
#pragma unroll
    for (int i = 0; i < kCouples / 2; ++i) mma(dots, weights + 4 * i, x + 2 * i);
    if constexpr (Codec::kHasOffsets) add_up<W, kCouples / 2>(x_sums, x);
  }

  /// A group's scale, and its offset less what decoding adds.
  template <class Scale>
  __device__ static float2 load_group(const StoredMatrix& weights, std::int64_t group) {
    const auto load = [&](const std::byte* values) {
      return to_float(reinterpret_cast<const Scale*>(values)[group]);
    };
    const float scale = load(weights.scales);
    const float offset = Codec::kHasOffsets ? load(weights.offsets) : 0;
    return {scale, fmaf(-Decode::excess(false), scale, offset)};
  }

  __device__ static void scale_into(float& total, float2 group, float dot, float x_sum) {
    if constexpr (Codec::kHasOffsets) total = fmaf(group.y, x_sum, total);
    total = fmaf(group.x, dot, total);
  }
};

/// What element `at` of the result is multiplied by, if anything.
template <class X>
__device__ X up_at(const Gather& gather, std::int64_t at) {
  return gather.up == nullptr ? X{} : static_cast<const X*>(gather.up)[at];
}

template <class X>
__device__ void write_result(const Gather& gather, std::int64_t at, float sum, X up) {
  float value = sum * gather.weights.global_scale;
  if (gather.up != nullptr) {
    const GateForm<float> swiglu({Activation::Kind::kSwiGLU});
    value = swiglu(value, to_float(up), [](float z) { return ptx::sigmoid(z); });
  }
  static_cast<X*>(gather.y)[at] = from_float<X>(value);
}

}  // namespace switchglu::cuda
