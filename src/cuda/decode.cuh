#pragma once

// From a tile's codes to MMA operands, exactly: one decoder for each family of element codes.
//
// A decoder for activations of type X has
//   Operand              the type that it decodes to
//   excess(odd)          what a decoded value in an even or odd row has beyond the code's own
//   kShortfall           the power of two that a code's bare bits lack, read as an operand
//   couple(words, c)     couple `c` of a lane's words: a constant once the loops are unrolled

#include <cstdint>
#include <type_traits>

#include "cuda/layout.h"
#include "cuda/mma.cuh"
#include "formats/codes.h"

namespace switchglu::cuda {

constexpr std::uint32_t in_both_halves(std::uint32_t half) { return half * 0x10001; }
constexpr std::uint32_t low_bits(int count) { return (1U << count) - 1; }

/// The bits of a 16-bit floating-point type.
template <class T>
struct Half {
  static constexpr bool kIsBFloat = std::is_same_v<T, BFloat16>;
  using Native = std::conditional_t<kIsBFloat, __nv_bfloat162, __half2>;
  static constexpr int kMantissa = kIsBFloat ? 7 : 10;
  static constexpr int kExponentBias = kIsBFloat ? 127 : 15;

  static constexpr std::uint32_t power_of_two(int exponent) {
    return in_both_halves((kExponentBias + exponent) << kMantissa);
  }

  /// One half in both. Arithmetic instructions do this for nothing.
  __device__ static std::uint32_t twice(Couple<T> both, bool right) {
    const auto native = load_unaligned<Native>(&both);
    return from_native(right ? Native{native.y, native.y} : Native{native.x, native.x}).bits;
  }
  /// The larger of `a` and the magnitude of `b`.
  __device__ static Couple<T> larger_magnitude(std::uint32_t a, std::uint32_t b) {
    return from_native(__hmax2(load_unaligned<Native>(&a), __habs2(load_unaligned<Native>(&b))));
  }
  __device__ static Couple<T> subtract(std::uint32_t a, std::uint32_t b) {
    return from_native(__hsub2(load_unaligned<Native>(&a), load_unaligned<Native>(&b)));
  }
  __device__ static Couple<T> multiply(std::uint32_t a, std::uint32_t b) {
    return from_native(__hmul2(load_unaligned<Native>(&a), load_unaligned<Native>(&b)));
  }
  __device__ static Couple<T> multiply_add(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
    return from_native(__hfma2(load_unaligned<Native>(&a), load_unaligned<Native>(&b),
                               load_unaligned<Native>(&c)));
  }
  __device__ static Couple<T> from_native(Native value) {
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

template <class Code, class X, bool kScattered = kIsScattered<Code>, CodeFamily = Code::kFamily>
struct Decoder;

/// Writes the code into the mantissa of a power of two, at the place that is worth 1.
template <class Code, class X>
struct Decoder<Code, X, false, CodeFamily::kUnsigned> {
  using Operand = std::conditional_t<sizeof(X) == 2, X, Float16>;
  using Bits = Half<Operand>;
  static constexpr bool kOverflowsMantissa = Code::kBits > Bits::kMantissa;
  /// float32 results have no digits to spare, so there the power is taken from each code.
  static constexpr bool kSubtracts = sizeof(X) == 4;

  /// A smaller power costs fewer digits when it is taken from a group's sum. bfloat16 results have
  /// digits to spare, and save a shift with the code at the bottom. Two narrow codes share a shift.
  static constexpr int power(bool odd) {
    constexpr int kShared = Code::kBits <= 3 ? Code::kBits : 0;
    return Bits::kIsBFloat ? Bits::kMantissa - odd * kShared : Code::kBits + !odd * kShared;
  }
  static constexpr float excess(bool odd) {
    return kSubtracts ? 0 : (kOverflowsMantissa ? -1 : 1) * (1 << power(odd));
  }
  static constexpr int kShortfall = Bits::kExponentBias - 1 + Bits::kMantissa;

  __device__ static Couple<Operand> couple(const std::uint32_t* words, int index) {
    const std::uint32_t base = Bits::power_of_two(power(index % 2));
    const int place = Bits::kMantissa - power(index % 2);
    const std::uint32_t code = extract(words, index * Code::kBits, Code::kBits, place);
    if constexpr (kOverflowsMantissa) {
      // (128 + low seven bits) - (256 or, with the top bit set, 128) is code - 128.
      static_assert(Code::kBits == Bits::kMantissa + 1);
      constexpr std::uint32_t kTop = in_both_halves(1U << Bits::kMantissa);
      return Bits::subtract(ptx::and_or(code, in_both_halves(low_bits(Bits::kMantissa)), base),
                            ptx::and_or(~code, kTop, base));
    } else {
      const std::uint32_t value =
          ptx::and_or(code, in_both_halves(low_bits(Code::kBits) << place), base);
      return kSubtracts ? Bits::subtract(value, base) : Couple<Operand>{value};
    }
  }
};

/// Moves the sign and the magnitude to where the wider type has them, and corrects the exponent.
template <class Code, class X, bool kScattered>
struct Decoder<Code, X, kScattered, CodeFamily::kMiniFloat> {
  using Operand = std::conditional_t<sizeof(X) == 2, X, Float16>;
  using Bits = Half<Operand>;
  static constexpr float excess(bool /*odd*/) { return 0; }
  static constexpr int kShortfall = Bits::kExponentBias - Code::kExponentBias;

  __device__ static Couple<Operand> couple(const std::uint32_t* words, int index) {
    return Bits::multiply(tiny_couple(words, index), Bits::power_of_two(kShortfall));
  }

  __device__ static std::uint32_t tiny_couple(const std::uint32_t* words, int index) {
    constexpr int kMagnitude = Code::kBits - 1;
    constexpr int kTo = Bits::kMantissa - Code::kMantissa;
    if constexpr (kScattered) {
      const std::uint32_t word = words[index / 4];
      const auto place = [](int bit) { return bit == kMagnitude ? 15 : kTo + bit; };
      const auto turn = [&](int bit) { return place(bit) - scattered_place(index % 4, bit); };
      std::uint32_t value = 0;
#pragma unroll
      for (int bit = 0; bit < Code::kBits; ++bit) {
        // Bits that turn as far go together, with the first of them.
        std::uint32_t mask = 0;
#pragma unroll
        for (int other = 0; other < Code::kBits; ++other) {
          if (turn(other) == turn(bit)) mask |= 1U << place(other);
        }
        if ((mask & low_bits(place(bit))) != 0) continue;
        const int by = turn(bit);
        value |= (by < 0 ? __funnelshift_r(word, word, -by) : word << by) & in_both_halves(mask);
      }
      return value;
    } else {
      const int position = index * Code::kBits;
      const std::uint32_t sign =
          extract(words, position + kMagnitude, 1, 15) & in_both_halves(0x8000);
      return ptx::and_or(extract(words, position, kMagnitude, kTo),
                         in_both_halves(low_bits(kMagnitude) << kTo), sign);
    }
  }
};

template <class Code, class X>
struct Decoder<Code, X, false, CodeFamily::kFloat> {
  using Operand = typename Code::Type;
  static constexpr float excess(bool /*odd*/) { return 0; }

  __device__ static Couple<Operand> couple(const std::uint32_t* words, int index) {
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

/// Loads this lane's words of a tile in shared memory.
template <int kBits>
__device__ void load_words(std::uint32_t (&words)[kBits], std::uint32_t tile) {
  const unsigned lane = lane_index();
  constexpr int kWords = words_per_vector(kBits);
  struct alignas(4 * kWords) Vector {
    std::uint32_t words[kWords];
  };
#pragma unroll
  for (int i = 0; i < kBits / kWords; ++i) {
    const Vector vector = ptx::shared<Vector>(tile + lane * sizeof(Vector))[i * kWarpSize];
#pragma unroll
    for (int j = 0; j < kWords; ++j) words[i * kWords + j] = vector.words[j];
  }
}

}  // namespace switchglu::cuda
