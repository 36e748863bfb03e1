#pragma once

// The one quantizer, and its inverse. Compiled without FMA contraction, the quantizer gives the
// same bits on every device.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/codec_list.h"

namespace switchglu {

/// Quantizes `count` groups. Rows in the unpacked layout are whole groups, so any number of rows
/// are one sequence of groups.
struct Quantize {
  Format format;  ///< of a scaled codec, with any offsets of the scales' type
  float global_scale = 1;
  float max_weight = 0;  ///< a group with a larger magnitude gets a scale of NaN
  std::int64_t count = 0;
  const void* weights = nullptr;
  DType dtype = DType::kFloat32;
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;
  std::byte* offsets = nullptr;
};

/// Dequantizes `vectors` times `kVector` weights.
struct Dequantize {
  /// So many codes are whole bytes, and lie in one group.
  static constexpr int kVector = 8;

  Format format;
  StoredMatrix stored;
  std::int64_t vectors = 0;
  void* weights = nullptr;
  DType dtype = DType::kFloat32;

  /// Returns the weights of vector number `index`, each rounded once.
  template <class Codec>
  [[nodiscard]] SWITCHGLU_INLINE std::array<float, kVector> values(std::int64_t index) const {
    using Code = Codec::Element;
    constexpr int kSubBlock = Codec::kSuperBlock.sub_block;
    const int columns = Codec::kHasSuperBlocks ? kSubBlock : format.group_size;
    const auto [scale, offset] =
        Codec::load_group(format, stored, Codec::kIsScaled ? index * kVector / columns : 0);
    std::array<float, kVector> result{};
    for (int i = 0; i < kVector; ++i) {
      const std::uint32_t code = Codec::load_code(stored, index, i);
      const float value = std::is_same_v<Code, E4M3Code>
                              ? to_float(E4M3{static_cast<std::uint8_t>(code)})  // NaN too
                              : Code::value(code);
      result[i] =
          Codec::kHasOffsets ? fmaf(scale, value, offset) : scale * value * stored.global_scale;
    }
    return result;
  }
};

namespace quantizer {

/// Rounds a value below 2^51 to the nearest integer, ties to even, without a call.
SWITCHGLU_INLINE double nearest(double value) { return value + 0x1.8p52 - 0x1.8p52; }

template <int kBits>
SWITCHGLU_INLINE std::uint32_t encode(UnsignedCode<kBits> /*code*/, double value) {
  return static_cast<std::uint32_t>(nearest(std::clamp(value, 0.0, (1 << kBits) - 1.0)));
}

/// E4M3's very largest magnitude is NaN.
template <class Code>
constexpr std::uint32_t kLargestCode =
    (1U << (Code::kBits - 1)) - (std::is_same_v<Code, E4M3Code> ? 2 : 1);

template <int kExponent, int kMantissa>
SWITCHGLU_INLINE std::uint32_t encode(MiniFloatCode<kExponent, kMantissa> /*code*/, double value) {
  using Code = MiniFloatCode<kExponent, kMantissa>;
  const double magnitude = std::min<double>(std::abs(value), Code::value(kLargestCode<Code>));
  // Subnormals are as far apart as the lowest normal numbers.
  const int exponent =
      std::max(static_cast<int>(bits_of(static_cast<float>(magnitude)) >> 23) - 127,
               1 - Code::kExponentBias);
  const double steps = nearest(magnitude * float_from_bits((127 + kMantissa - exponent) << 23));
  const auto code = ((exponent + Code::kExponentBias - 1) << kMantissa) + static_cast<int>(steps);
  return code | (value < 0 ? 1U << (Code::kBits - 1) : 0);
}

/// Gives a group the one of a few scales and offsets, MLX's rule among them, that leaves it the
/// least squared error.
template <class Codec, class Scale>
class GroupQuantizer {
  using Code = Codec::Code;
  static constexpr int kMaxGroupSize = Codec::kGroupSizes.back();

 public:
  SWITCHGLU_INLINE GroupQuantizer(const Quantize& groups, std::int64_t group)
      : size_(groups.format.group_size) {
    double least = INFINITY;
    double most = -least;
    for (int i = 0; i < size_; ++i) {
      const float weight = read_float(groups.weights, groups.dtype, group * size_ + i);
      if (!(fabsf(weight) <= groups.max_weight)) return;
      weights_[i] = weight / double{groups.global_scale};
      least = std::min(least, weights_[i]);
      most = std::max(most, weights_[i]);
    }
    if constexpr (Codec::kHasOffsets) {
      search_affine(least, most);
    } else {
      const double ideal =
          std::max(std::abs(least), std::abs(most)) / Code::value(kLargestCode<Code>);
      if constexpr (sizeof(Scale) == 1) {
        search_scales(ideal);
      } else {
        consider_rounded(ideal, 0);
      }
    }
  }

  SWITCHGLU_INLINE void write(const Quantize& groups, std::int64_t group) const {
    memcpy(groups.scales + group * sizeof(Scale), &best_.scale, sizeof(Scale));
    if constexpr (Codec::kHasOffsets) {
      memcpy(groups.offsets + group * sizeof(Scale), &best_.offset, sizeof(Scale));
    }
    std::byte* out = groups.codes + group * size_ * Code::kBits / 8;
    std::uint32_t pending = 0;
    int count = 0;
    for (int i = 0; i < size_; ++i) {
      pending |= std::uint32_t{best_.codes[i]} << count;
      for (count += Code::kBits; count >= 8; count -= 8, pending >>= 8) {
        *out++ = static_cast<std::byte>(pending);
      }
    }
  }

 private:
  struct Candidate {
    Scale scale{}, offset{};
    std::array<std::uint8_t, kMaxGroupSize> codes{};
    double error = INFINITY;
  };

  /// Codes are chosen for the scale and offset as they will be stored.
  SWITCHGLU_INLINE void consider(Scale scale, Scale offset = {}) {
    const double step = to_float(scale);
    const double start = Codec::kHasOffsets ? to_float(offset) : 0;
    if (!std::isfinite(step + start)) return;
    const double inverse = step == 0 ? 0 : 1 / step;
    Candidate candidate{scale, offset, {}, 0};
    for (int i = 0; i < size_; ++i) {
      candidate.codes[i] = encode(Code{}, (weights_[i] - start) * inverse);
      const double miss = step * Code::value(candidate.codes[i]) + start - weights_[i];
      candidate.error += miss * miss;
    }
    if (candidate.error < best_.error) best_ = candidate;
  }

  SWITCHGLU_INLINE void consider_rounded(double scale, double offset) {
    consider(from_float<Scale>(static_cast<float>(scale)),
             from_float<Scale>(static_cast<float>(offset)));
  }

  SWITCHGLU_INLINE void search_affine(double least, double most) {
    const double step = (most - least) / ((1 << Code::kBits) - 1);
    consider_rounded(step, least);
    if (step == 0) return;

    // A subnormal float16 scale has few digits. Rounded down, even to zero, it clips the weights.
    if constexpr (std::is_same_v<Scale, Float16>) {
      if (step < 0x1p-14) consider_rounded(std::ceil(step * 0x1p24) * 0x1p-24, least);
    }

    // MLX starts from the end of larger magnitude, and stretches the step until zero has a code.
    const double edge = -least > most ? least : most;
    const double steps_to_zero = std::round(std::abs(edge) / step);
    consider_rounded(-edge / steps_to_zero, edge);

    // The line that fits the best codes so far.
    double codes = 0;
    double squares = 0;
    double weights = 0;
    double products = 0;
    for (int i = 0; i < size_; ++i) {
      const double code = best_.codes[i];
      codes += code;
      squares += code * code;
      weights += weights_[i];
      products += code * weights_[i];
    }
    const auto count = static_cast<double>(size_);
    const double spread = count * squares - codes * codes;
    if (spread == 0) return;
    const double slope = (count * products - codes * weights) / spread;
    consider_rounded(slope, (weights - slope * codes) / count);
  }

  /// Tries the neighbours of the scale that would give the largest weight the largest code.
  SWITCHGLU_INLINE void search_scales(double ideal) {
    constexpr bool kIsPower = std::is_same_v<Scale, E8M0>;
    constexpr int kLargest = kIsPower ? 254 : static_cast<int>(kLargestCode<E4M3Code>);
    const int middle = static_cast<int>(kIsPower ? bits_of(static_cast<float>(ideal)) >> 23
                                                 : encode(E4M3Code{}, ideal));
    for (int bits = std::max(middle - (kIsPower ? 0 : 1), 0);
         bits <= std::min(middle + 1, kLargest); ++bits) {
      consider({static_cast<std::uint8_t>(bits)});
    }
  }

  int size_;
  std::array<double, kMaxGroupSize> weights_;
  /// Until a search finds better. With every bit set, a scale of any type is NaN.
  Candidate best_{load_unaligned<Scale>("\xFF\xFF\xFF\xFF")};
};

}  // namespace quantizer

/// Calls `visitor(std::type_identity<GroupQuantizer>{})` with the one for `format`.
template <class Visitor>
void visit_quantizer(const Format& format, const Visitor& visitor) {
  visit_codec(format, [&]<class Codec>(Codec) {
    if constexpr (Codec::kHasUnpackedOps) {
      const std::vector<DType>& types = format.info().scale_types;
      const auto index = std::ranges::find(types, format.scale_type) - types.begin();
      visit_type(typename Codec::ScaleTypes{}, index, [&]<class Scale>(Scale) {
        visitor(std::type_identity<quantizer::GroupQuantizer<Codec, Scale>>{});
      });
    }
  });
}

}  // namespace switchglu
