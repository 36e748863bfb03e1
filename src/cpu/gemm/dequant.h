#pragma once

// A decoder turns a tile's codes into floats, one column of a vector of rows at a time. It has:
//
//   kStep              the number of columns after which it ends on a word boundary
//   kWordBytes         the size of the layout's word
//   kHeld              the registers that it holds between columns for each vector of rows
//   factor(i)          a power of two that is cheaper to take out of the input than the weights
//   column(words, i)   column i of the step at `words`, times its factor; i is a constant
//   each_column(f)     calls f(i, decode) for each column, where decode(words) is that column

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>

#include "cpu/isa/vector.h"
#include "cpu/layout.h"
#include "formats/codes.h"

namespace switchglu::cpu {

template <class Simd, class Code>
struct Decoder;

/// Returns a code's levels plus `bias`, and zeros after the last.
template <HasLevels Code>
consteval ByteTable levels_of(int bias = 0) {
  return [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    return ByteTable{static_cast<std::int8_t>(
        kAt < std::ssize(Code::kLevels) ? Code::kLevels[kAt] + bias : 0)...};
  }(std::make_integer_sequence<int, 16>());
}

/// Loads word number `word` of a vector of rows, whose words have `kBits`.
template <class Simd, int kBits>
SWITCHGLU_INLINE Words<Simd> load_word(const std::byte* words, std::ptrdiff_t word) {
  const std::byte* from = words + word * (kTileRows * kBits / 8);
  if constexpr (kBits == 16) return Simd::extend(reinterpret_cast<const std::uint16_t*>(from));
  return load_unaligned<Words<Simd>>(from);
}

/// Masks a code where it lies in its word, and converts that: two instructions. Only the code that
/// reaches a word's sign bit has to be shifted.
template <class Simd, int kBits, int kWord>
struct Decoder<Simd, UnsignedCode<kBits, kWord>> {
  static constexpr int kStep = kWord / std::gcd(kWord, kBits);
  static constexpr int kWordBytes = kWord / 8;
  static constexpr int kHeld = 0;

  static constexpr float factor(int i) {
    const int shift = i * kBits % kWord;
    return shift + kBits < kWord ? static_cast<float>(1U << shift) : 1;
  }

  SWITCHGLU_INLINE static Floats<Simd> column(const std::byte* words, std::ptrdiff_t i) {
    const std::ptrdiff_t word = i * kBits / kWord;
    const auto shift = static_cast<std::uint32_t>(i * kBits % kWord);
    if (shift + kBits < kWord)
      return from_integers<Simd>(load_word<Simd, kWord>(words, word) & kMasks[i]);
    Words<Simd> code = load_word<Simd, kWord>(words, word) >> shift;
    if (shift + kBits > kWord)
      code = (code | load_word<Simd, kWord>(words, word + 1) << (kWord - shift)) & kMasks[0];
    return from_integers<Simd>(code);
  }

  template <class Visitor>
  SWITCHGLU_INLINE static void each_column(const Visitor& visitor) {
    std::ptrdiff_t i = 0;
#pragma GCC unroll 8
    for (std::ptrdiff_t word = 0; word < kStep * kBits / kWord; ++word) {
      const std::ptrdiff_t last = (kWord * word + kWord - 1) / kBits;
      // Were this unrolled, compilers would keep the masks in registers and the sums on the stack.
#pragma GCC unroll 1
      for (; i < last; ++i) {
        const Words<Simd> mask = Words<Simd>{} + kMasks[i];
        visitor(i, [&](const std::byte* words) {
          return from_integers<Simd>(load_word<Simd, kWord>(words, word) & mask);
        });
      }
      const auto shift = static_cast<std::uint32_t>(last * kBits % kWord);
      visitor(i++, [&](const std::byte* words) {
        Words<Simd> code = load_word<Simd, kWord>(words, word) >> shift;
        // The word after a step's last is masked away, and is still within the expert.
        if constexpr (kWord % kBits != 0)
          code = (code | load_word<Simd, kWord>(words, word + 1) << (kWord - shift)) & kMasks[0];
        return from_integers<Simd>(code);
      });
    }
  }

 private:
  static constexpr std::array<std::uint32_t, kStep> kMasks = [] {
    std::array<std::uint32_t, kStep> masks{};
    for (int i = 0; i < kStep; ++i) masks[i] = ((1U << kBits) - 1) << (i * kBits % kWord);
    return masks;
  }();
};

/// Looks a code up in the table of its levels.
template <class Simd, HasLevels Code>
struct Decoder<Simd, Code> {
  static constexpr int kStep = 8;
  static constexpr int kWordBytes = 4;
  static constexpr int kHeld = 2;

  static constexpr float factor(int /*i*/) { return Simd::kLevelFactor / Code::kUnit; }

  SWITCHGLU_INLINE static Floats<Simd> column(const std::byte* words, int i) {
    return Simd::level(levels_of<Code>(), load_unaligned<Words<Simd>>(words), i);
  }

  /// Unrolled, so that the columns can share their lookups.
  template <class Visitor>
  SWITCHGLU_INLINE static void each_column(const Visitor& visitor) {
#pragma GCC unroll 8
    for (int i = 0; i < kStep; ++i) {
      visitor(i, [i](const std::byte* words) { return column(words, i); });
    }
  }
};

template <class Simd>
struct Decoder<Simd, E4M3Code> {
  static constexpr int kStep = 4;  // a cache line, so that none is prefetched twice
  static constexpr int kWordBytes = 1;
  static constexpr int kHeld = 0;

  static constexpr float factor(int /*i*/) { return Simd::kE4M3Factor; }

  SWITCHGLU_INLINE static Floats<Simd> column(const std::byte* words, std::ptrdiff_t i) {
    return Simd::widen(reinterpret_cast<const E4M3*>(words) + i * kTileRows);
  }

  template <class Visitor>
  SWITCHGLU_INLINE static void each_column(const Visitor& visitor) {
#pragma GCC unroll 1
    for (std::ptrdiff_t i = 0; i < kStep; ++i) {
      visitor(i, [i](const std::byte* words) { return column(words, i); });
    }
  }
};

template <class Simd, class T>
struct Decoder<Simd, FloatCode<T>> {
  static constexpr int kStep = 1;
  static constexpr int kWordBytes = sizeof(T);
  static constexpr int kHeld = 0;

  static constexpr float factor(int /*i*/) { return 1; }

  SWITCHGLU_INLINE static Floats<Simd> column(const std::byte* words, int /*i*/) {
    return load_as_floats<Simd, T>(words);
  }

  template <class Visitor>
  SWITCHGLU_INLINE static void each_column(const Visitor& visitor) {
    visitor(0, [](const std::byte* words) { return column(words, 0); });
  }
};

}  // namespace switchglu::cpu
