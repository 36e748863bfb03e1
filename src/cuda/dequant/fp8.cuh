#pragma once

// From codes to the E4M3 fragments of a k32 MMA, for `act_bits=8`.
//
// The packed layout gives a lane two neighbouring columns of every eight, and the fragment wants
// four of every 16. A sum does not mind the order of its terms, so the activations are stored in
// the weights' order instead:
//
//   Fp8Requantizer   0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15
//   Fp8Passthrough   0 8 1 9 | 2 10 3 11 | 4 12 5 13 | 6 14 7 15

#include <cstdint>

#include "cuda/dequant/scales.cuh"

namespace switchglu::cuda {

/// Dequantizes 4-bit codes in float16, and rounds the weights to E4M3 under a power of two for each
/// row. The accumulators then need no scale until the epilogue.
template <class Config>
class Fp8Requantizer {
  using Converter = CodeConverter<typename Config::Codec::Code, Float16>;
  using Bits = HalfOps<Float16>;
  /// No weight reaches 2^5 times a row's power of two, and E4M3 holds 2^8.
  static constexpr int kHeadroom = 3;

 public:
  using Scales = float2;

  __device__ explicit Fp8Requantizer(char2 row_exponents)
      : factors_{exp2_of(kHeadroom - row_exponents.x), exp2_of(kHeadroom - row_exponents.y)},
        row_scales_{exp2_of(row_exponents.x - kHeadroom), exp2_of(row_exponents.y - kHeadroom)} {}

  __device__ float2 row_scales() const { return row_scales_; }

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    // Returns both rows' registers for run number `run` of 16 columns.
    const auto registers = [&](int run) {
      const int step = run * 16 / Config::kScaleK;
      const float2 scale = times(all.scales[n_tile][step], factors_);
      const float2 offset = times({all.template offset<Converter>(n_tile, step, false),
                                   all.template offset<Converter>(n_tile, step, true)},
                                  factors_);
      const Packed2<Float16> scales = pack2<Float16>(scale.x, scale.y);
      const Packed2<Float16> offsets = pack2<Float16>(offset.x, offset.y);
      const auto pair = [&](int index) {
        return Bits::multiply_add(
                   Converter::pair(words, index).bits, Bits::broadcast(scales, index % 2),
                   Config::Codec::kHasOffsets ? Bits::broadcast(offsets, index % 2) : 0)
            .bits;
      };
      return uint2{ptx::e4m3x4(pair(4 * run), pair(4 * run + 2)),
                   ptx::e4m3x4(pair(4 * run + 1), pair(4 * run + 3))};
    };
    const uint2 first = registers(2 * mma);
    const uint2 second = registers(2 * mma + 1);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  float2 factors_;
  float2 row_scales_;
};

/// Codes go through the MMA exactly: E4M3 as it is, and 4-bit integers less their zero points. A
/// K-tile has one scale for each row, and a second set of accumulators would not fit. So the
/// accumulators count in the current K-tile's scale, and are converted from one to the next.
template <class Config>
class Fp8Passthrough {
 public:
  using Scales = float2;

  __device__ explicit Fp8Passthrough(char2 row_exponents)
      : floors_{floor_of(row_exponents.x), floor_of(row_exponents.y)} {}

  __device__ float2 row_scales() const { return times(scales_, {kUnit, kUnit}); }

  /// Returns the factors that take the accumulators to the `next` scales.
  __device__ float2 change_scales(float2 next) {
    const float2 previous = scales_;
    scales_ = {fabsf(next.x) < floors_.x ? floors_.x : next.x,
               fabsf(next.y) < floors_.y ? floors_.y : next.y};
    return {__fdividef(previous.x, scales_.x), __fdividef(previous.y, scales_.y)};
  }

  template <class AllScales>
  __device__ uint4 fragment(const AllScales& all, int n_tile, const std::uint32_t* words,
                            int mma) const {
    if constexpr (Config::Codec::kHasZeroPoints) {
      const std::uint32_t even = __byte_perm(all.zero_points[n_tile][0], 0, 0x0000);
      const std::uint32_t odd = __byte_perm(all.zero_points[n_tile][0], 0, 0x2222);
      words += 2 * mma;
      return {difference(even, words[0]), difference(odd, words[0] >> 4),
              difference(even, words[1]), difference(odd, words[1] >> 4)};
    } else {
      words += 4 * mma;
      return {__byte_perm(words[0], words[1], 0x6240), __byte_perm(words[0], words[1], 0x7351),
              __byte_perm(words[2], words[3], 0x6240), __byte_perm(words[2], words[3], 0x7351)};
    }
  }

 private:
  /// As E4M3, the bytes 0 to 15 are multiples of 2^-9.
  static constexpr float kUnit = Config::Codec::kHasZeroPoints ? -512 : 1;

  /// Returns the zero points less the bytes' low nibbles, as signs and magnitudes.
  __device__ static std::uint32_t difference(std::uint32_t zero_points, std::uint32_t word) {
    constexpr std::uint32_t kSigns = 0x80808080;
    const std::uint32_t codes = word & 0x0F0F0F0F;
    return ptx::lop3_and_or(codes + (kSigns - zero_points), kSigns,
                            __vabsdiffu4(codes, zero_points));
  }

  /// A scale that is negligible beside the row's largest is raised, so that no factor overflows.
  __device__ static float floor_of(int row_exponent) {
    return exp2_of(max(row_exponent - 30, -126));
  }

  float2 floors_;
  float2 scales_ = floors_;
};

}  // namespace switchglu::cuda
