#pragma once

// A decoder turns one column of a tile's codes into floats, a vector of rows at a time.
//
// kStep             how many columns end on a word boundary; loops are unrolled over them
// kWordBytes        as in the layout
// decode(words, i)  column i of the step that starts at `words`, times factor(i)
// factor(i)         a power of two that is cheaper to take out of the input than out of each weight

#include <cstddef>
#include <numeric>

#include "cpu/kernels/vector.h"
#include "cpu/layout.h"
#include "formats/codes.h"

namespace switchglu::cpu {

template <class Simd, class Code>
struct Decoder;

/// Masks a code where it lies in its word, and converts that: two instructions.
template <class Simd, class Code>
  requires(Code::kFamily == CodeFamily::kUnsigned)
struct Decoder<Simd, Code> {
  static constexpr int kStep = 32 / std::gcd(32, Code::kBits);
  static constexpr int kWordBytes = 4;

  static constexpr float factor(int i) {
    return is_inside(i) ? static_cast<float>(1U << shift(i)) : 1;
  }

  SWITCHGLU_INLINE static Floats<Simd> decode(const std::byte* words, int i) {
    constexpr std::uint32_t kMask = (1U << Code::kBits) - 1;
    constexpr std::ptrdiff_t kNextWord = std::ptrdiff_t{kTileRows} * kWordBytes;
    const std::byte* word = words + i * Code::kBits / 32 * kNextWord;
    const auto low = load_unaligned<Words<Simd>>(word);
    if (is_inside(i)) return from_integers<Simd>(low & (kMask << shift(i)));
    if (shift(i) + Code::kBits == 32) return from_integers<Simd>(low >> shift(i));
    const auto high = load_unaligned<Words<Simd>>(word + kNextWord);
    return from_integers<Simd>(((low >> shift(i)) | (high << (32 - shift(i)))) & kMask);
  }

 private:
  static constexpr int shift(int i) { return i * Code::kBits % 32; }
  /// Whether the code stays below its word's sign bit.
  static constexpr bool is_inside(int i) { return shift(i) + Code::kBits < 32; }
};

/// Looks a code up in a table of its sixteen values.
template <class Simd, class Code>
  requires(Code::kFamily == CodeFamily::kMiniFloat && Code::kBits == 4)
struct Decoder<Simd, Code> {
  static constexpr int kStep = 8;
  static constexpr int kWordBytes = 4;

  static constexpr float factor(int /*i*/) { return Simd::kNibbleFactor; }

  SWITCHGLU_INLINE static Floats<Simd> decode(const std::byte* words, int i) {
    return Simd::template nibble<Code>(load_unaligned<Words<Simd>>(words), i);
  }
};

template <class Simd>
struct Decoder<Simd, E4M3Code> {
  static constexpr int kStep = 4;
  static constexpr int kWordBytes = 1;

  static constexpr float factor(int /*i*/) { return Simd::kE4M3Factor; }

  SWITCHGLU_INLINE static Floats<Simd> decode(const std::byte* words, int i) {
    return Simd::widen(reinterpret_cast<const E4M3*>(words) + std::ptrdiff_t{i} * kTileRows);
  }
};

template <class Simd, class T>
struct Decoder<Simd, FloatCode<T>> {
  static constexpr int kStep = 1;
  static constexpr int kWordBytes = sizeof(T);

  static constexpr float factor(int /*i*/) { return 1; }

  SWITCHGLU_INLINE static Floats<Simd> decode(const std::byte* words, int /*i*/) {
    return load_as_floats<Simd, T>(words);
  }
};

}  // namespace switchglu::cpu
