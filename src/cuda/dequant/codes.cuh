#pragma once

// From a subtile's codes to MMA operands, exactly. Each family of element codes has a
// `CodeConverter`, which for activations of type X has these members:
//
//   Operand            the type that it converts to
//   pair(words, p)     packed pair `p` of a lane's words; `p` is a constant after unrolling
//   magic_bias(odd)    what a converted value in an even or odd row has beyond the code's own
//   kExponentBiasGap   the power of two by which a code's bare bits are too small as an operand

#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/layout.h"
#include "cuda/ptx/mma.cuh"
#include "formats/codec.h"

namespace switchglu::cuda {

constexpr std::uint32_t in_both_halves(std::uint32_t half) { return half * 0x10001; }
constexpr std::uint32_t low_bits(int count) { return (1U << count) - 1; }

/// Arithmetic on a packed pair of 16-bit floats, given as their bits.
template <class T>
struct HalfOps {
  static constexpr bool kIsBFloat = std::is_same_v<T, BFloat16>;
  using Native = std::conditional_t<kIsBFloat, __nv_bfloat162, __half2>;
  static constexpr int kMantissa = kIsBFloat ? 7 : 10;
  static constexpr int kExponentBias = kIsBFloat ? 127 : 15;

  static constexpr std::uint32_t power_of_two(int exponent) {
    return in_both_halves((kExponentBias + exponent) << kMantissa);
  }

  /// Broadcasts one half to both. Arithmetic instructions do this for nothing.
  __device__ static std::uint32_t broadcast(Packed2<T> both, bool right) {
    const auto native = load_unaligned<Native>(&both);
    return from_native(right ? Native{native.y, native.y} : Native{native.x, native.x}).bits;
  }
  /// Returns the larger of `a` and the magnitude of `b`.
  __device__ static Packed2<T> larger_magnitude(std::uint32_t a, std::uint32_t b) {
    return from_native(__hmax2(load_unaligned<Native>(&a), __habs2(load_unaligned<Native>(&b))));
  }
  __device__ static Packed2<T> subtract(std::uint32_t a, std::uint32_t b) {
    return from_native(__hsub2(load_unaligned<Native>(&a), load_unaligned<Native>(&b)));
  }
  __device__ static Packed2<T> multiply(std::uint32_t a, std::uint32_t b) {
    return from_native(__hmul2(load_unaligned<Native>(&a), load_unaligned<Native>(&b)));
  }
  __device__ static Packed2<T> multiply_add(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    return from_native(__hfma2(load_unaligned<Native>(&a), load_unaligned<Native>(&b),
                               load_unaligned<Native>(&c)));
  }
  __device__ static Packed2<T> from_native(Native value) {
    return {load_unaligned<std::uint32_t>(&value)};
  }
};

/// Moves `count` bits from `position` of both streams to bit `to` of their halves. The bits around
/// them are left for the caller to mask.
__device__ inline std::uint32_t extract(const std::uint32_t* words, int position, int count,
                                        int to) {
  const auto shifted = [](std::uint32_t word, int by) { return by < 0 ? word >> -by : word << by; };
  const int word = position / 16;
  const int first = position % 16;
  const std::uint32_t head = shifted(words[word], to - first);
  if (first + count <= 16) return head;
  const std::uint32_t head_mask = in_both_halves(low_bits(16 - first) << to);
  return (head & head_mask) | (shifted(words[word + 1], to + 16 - first) & ~head_mask);
}

/// An odd row's narrow integer stays this far above the even row's, so that they share a shift.
template <int kBits>
inline constexpr int kOddShift = kBits <= 4 ? kBits : 0;

/// Returns packed pair `index` of integer codes as subnormal 16-bit floats. An even row's codes
/// start at bit `even_shift`.
template <int kBits>
__device__ std::uint32_t subnormal_codes(const std::uint32_t* words, int index, int even_shift) {
  const int shift = even_shift + index % 2 * kOddShift<kBits>;
  return extract(words, index * kBits, kBits, shift) & in_both_halves(low_bits(kBits) << shift);
}

template <class Code, class X, bool kScattered = kIsScattered<Code>, CodeFamily = Code::kFamily>
struct CodeConverter;

/// The magic-number conversion: it writes the code into the mantissa of a power of two, at the bit
/// that is worth 1. That power is the bias.
template <class Code, class X>
struct CodeConverter<Code, X, false, CodeFamily::kUnsigned> {
  using Operand = std::conditional_t<sizeof(X) == 2, X, Float16>;
  using Bits = HalfOps<Operand>;
  static constexpr bool kOverflowsMantissa = Code::kBits > Bits::kMantissa;
  /// float32 results have no digits to spare, so there the bias is subtracted from each code.
  static constexpr bool kSubtractsBias = sizeof(X) == 4;

  /// A smaller bias costs fewer digits when it is subtracted from a group's sum. bfloat16 results
  /// have digits to spare, and save a shift with the code at the bottom. Two narrow codes share a
  /// shift.
  static constexpr int power(bool odd) {
    constexpr int kShared = Code::kBits <= 3 ? Code::kBits : 0;
    return Bits::kIsBFloat ? Bits::kMantissa - odd * kShared : Code::kBits + !odd * kShared;
  }
  static constexpr float magic_bias(bool odd) {
    return kSubtractsBias ? 0 : (kOverflowsMantissa ? -1 : 1) * (1 << power(odd));
  }
  static constexpr int kExponentBiasGap = Bits::kExponentBias - 1 + Bits::kMantissa;

  __device__ static Packed2<Operand> pair(const std::uint32_t* words, int index) {
    const std::uint32_t base = Bits::power_of_two(power(index % 2));
    const int place = Bits::kMantissa - power(index % 2);
    const std::uint32_t code = extract(words, index * Code::kBits, Code::kBits, place);
    if constexpr (kOverflowsMantissa) {
      // (128 + low seven bits) - (256 or, with the top bit set, 128) is code - 128.
      static_assert(Code::kBits == Bits::kMantissa + 1);
      constexpr std::uint32_t kTop = in_both_halves(1U << Bits::kMantissa);
      return Bits::subtract(ptx::lop3_and_or(code, in_both_halves(low_bits(Bits::kMantissa)), base),
                            ptx::lop3_and_or(~code, kTop, base));
    } else {
      const std::uint32_t value =
          ptx::lop3_and_or(code, in_both_halves(low_bits(Code::kBits) << place), base);
      return kSubtractsBias ? Bits::subtract(value, base) : Packed2<Operand>{value};
    }
  }
};

/// Moves the sign and the magnitude to where the wider type has them, and corrects the exponent.
template <class Code, class X, bool kScattered>
struct CodeConverter<Code, X, kScattered, CodeFamily::kMiniFloat> {
  using Operand = std::conditional_t<sizeof(X) == 2, X, Float16>;
  using Bits = HalfOps<Operand>;
  static constexpr float magic_bias(bool /*odd*/) { return 0; }
  static constexpr int kExponentBiasGap = Bits::kExponentBias - Code::kExponentBias;

  __device__ static Packed2<Operand> pair(const std::uint32_t* words, int index) {
    return Bits::multiply(subnormal_pair(words, index), Bits::power_of_two(kExponentBiasGap));
  }

  __device__ static std::uint32_t subnormal_pair(const std::uint32_t* words, int index) {
    constexpr int kMagnitude = Code::kBits - 1;
    constexpr int kTo = Bits::kMantissa - Code::kMantissa;
    if constexpr (kScattered) {
      const std::uint32_t word = words[index / 4];
      const auto place = [](int bit) { return bit == kMagnitude ? 15 : kTo + bit; };
      const auto rotation = [&](int bit) { return place(bit) - scattered_bit(index % 4, bit); };
      std::uint32_t value = 0;
#pragma unroll
      for (int bit = 0; bit < Code::kBits; ++bit) {
        // Bits that rotate as far go together, with the first of them.
        std::uint32_t mask = 0;
#pragma unroll
        for (int other = 0; other < Code::kBits; ++other) {
          if (rotation(other) == rotation(bit)) mask |= 1U << place(other);
        }
        if ((mask & low_bits(place(bit))) != 0) continue;
        const int by = rotation(bit);
        value |= (by < 0 ? __funnelshift_r(word, word, -by) : word << by) & in_both_halves(mask);
      }
      return value;
    } else {
      const int position = index * Code::kBits;
      const std::uint32_t sign =
          extract(words, position + kMagnitude, 1, 15) & in_both_halves(0x8000);
      return ptx::lop3_and_or(extract(words, position, kMagnitude, kTo),
                              in_both_halves(low_bits(kMagnitude) << kTo), sign);
    }
  }
};

template <class Code, class X>
struct CodeConverter<Code, X, false, CodeFamily::kFloat> {
  using Operand = typename Code::Type;
  static constexpr float magic_bias(bool /*odd*/) { return 0; }

  __device__ static Packed2<Operand> pair(const std::uint32_t* words, int index) {
    if constexpr (Code::kBits == 16) {
      return {words[index]};
    } else {
      const std::uint32_t low = words[2 * index];
      const std::uint32_t high = words[2 * index + 1];
      return {float_from_bits(__byte_perm(low, high, 0x5410)),
              float_from_bits(__byte_perm(low, high, 0x7632))};
    }
  }
};

/// Looks four codes up at once with byte permutations, in a table of the levels' low bytes and in
/// one of their high bytes. See `looked_up_byte` for the codes' order.
template <class Code, class X>
struct CodeConverter<Code, X, false, CodeFamily::kTable> {
  using Operand = std::conditional_t<sizeof(X) == 2, X, Float16>;
  using Bits = HalfOps<Operand>;
  static constexpr float magic_bias(bool /*odd*/) { return 0; }

  __device__ static Packed2<Operand> pair(const std::uint32_t* words, int index) {
    const std::uint32_t codes = words[index / 2 % 4] >> index / 8 * 16;
    return {__byte_perm(look_up<0>(codes), look_up<8>(codes), index % 2 == 0 ? 0x5140 : 0x7362)};
  }

 private:
  /// Returns the byte at `shift` of four levels as operands, which hold them exactly.
  static constexpr std::uint32_t table_word(int first, int shift) {
    std::uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const auto bits = std::bit_cast<std::uint32_t>(Code::kUnit * Code::kLevels[first + i]);
      const std::uint32_t magnitude = ((bits & 0x7FFFFFFF) >> (23 - Bits::kMantissa)) -
                                      ((127 - Bits::kExponentBias) << Bits::kMantissa);
      const std::uint32_t half = bits == 0 ? 0 : magnitude | bits >> 31 << 15;
      word |= (half >> shift & 0xFF) << 8 * i;
    }
    return word;
  }

  /// A permutation picks among eight bytes, by the low three bits of each code. `__byte_perm`
  /// ignores the fourth, which a bare `prmt` would take for a sign.
  template <int kShift, int kFirst = 0>
  __device__ static std::uint32_t look_up(std::uint32_t codes) {
    constexpr std::uint32_t kLow = table_word(kFirst, kShift);
    constexpr std::uint32_t kHigh = table_word(kFirst + 4, kShift);
    const std::uint32_t bytes = __byte_perm(kLow, kHigh, codes);
    if constexpr (kFirst + 8 < Code::kLevels.size()) {
      return __byte_perm(bytes, look_up<kShift, 8>(codes), (codes >> 1 & 0x4444) | 0x3210);
    } else {
      return bytes;
    }
  }
};

/// Subtracts the zero points from 4-bit codes, exactly. A masked code is a subnormal 16-bit float,
/// so one FMA does that, and leaves the difference too small by 2^`kTooSmall`.
template <class X>
class ZeroPointSubtracter {
  using Bits = HalfOps<X>;
  static constexpr int kLargestPower = Bits::kExponentBias;

 public:
  static constexpr int kTooSmall = Bits::kMantissa - 1;

  /// The even row's zero point is the low half of `zero_points`.
  __device__ explicit ZeroPointSubtracter(std::uint32_t zero_points)
      : minus_zeros_(Bits::multiply(zero_points,
                                    Bits::power_of_two(kLargestPower) | in_both_halves(0x8000))) {}

  __device__ Packed2<X> pair(const std::uint32_t* words, int index) const {
    return Bits::multiply_add(subnormal_codes<4>(words, index, 0),
                              Bits::power_of_two(kLargestPower - index % 2 * kOddShift<4>),
                              Bits::broadcast(minus_zeros_, index % 2));
  }

 private:
  Packed2<X> minus_zeros_;
};

/// Loads this lane's words of a subtile in shared memory.
template <int kBits>
__device__ void load_words(std::uint32_t* words, std::uint32_t subtile) {
  const unsigned lane = lane_index();
  constexpr int kWords = words_per_vector(kBits);
  struct alignas(4 * kWords) Vector {
    std::uint32_t words[kWords];
  };
#pragma unroll
  for (int i = 0; i < kBits / kWords; ++i) {
    const Vector vector = ptx::shared<Vector>(subtile + lane * sizeof(Vector))[i * kWarpSize];
#pragma unroll
    for (int j = 0; j < kWords; ++j) words[i * kWords + j] = vector.words[j];
  }
}

/// Gives lane t of each four the byte t of all four lanes' words.
__device__ inline std::uint32_t transpose_bytes(std::uint32_t word) {
  const unsigned lane = lane_index();
  word = __byte_perm(word, __shfl_xor_sync(ptx::kFullMask, word, 2), lane & 2 ? 0x3276 : 0x5410);
  return __byte_perm(word, __shfl_xor_sync(ptx::kFullMask, word, 1), lane & 1 ? 0x3715 : 0x6240);
}

/// Loads this lane's element codes of a subtile, which is number `index` of the K-tile at `start`.
/// A whole warp calls this. A grid's points come from global memory, and stay in the L1 cache.
template <class Codec>
__device__ void load_codes(std::uint32_t* words, const KTileLayout& k_tile, std::uint32_t start,
                           int index) {
  using Code = typename Codec::Code;
  const std::uint32_t subtile = start + k_tile.codes_start + index * subtile_bytes(Code::kBits);
  if constexpr (Codec::kHasGrid) {
    constexpr SuperBlock kBlock = Codec::kSuperBlock;
    std::uint32_t run[Code::kBits];
    load_words<Code::kBits>(run, subtile);
    const int lane = lane_index();
    const auto* header =
        ptx::shared<std::uint32_t>(start) + (lane / 4 * 2 + lane % 2) * kBlock.words;
    const std::uint32_t high = Code::high_bits(header[kBlock.indices_at / 32], kBlock.indices_at,
                                               2 * index + lane / 2 % 2);
    const auto look_up = [](const std::uint16_t* table, std::uint32_t at) {
      return look_up_halves(table, at);
    };
#pragma unroll
    for (int vector = 0; vector < 4; ++vector)
      words[vector] = transpose_bytes(Code::expand(run, high, vector, look_up));
  } else {
    load_words<Code::kBits>(words, subtile);
  }
}

}  // namespace switchglu::cuda
