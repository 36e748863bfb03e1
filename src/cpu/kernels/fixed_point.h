#pragma once

// The product for 4-bit integer codes and a token or two for each expert, where converting every
// code to a float takes longer than reading it.
//
// A span of the input becomes 21-bit fixed point: three signed 7-bit *digits* for each value, and
// one power of two. Byte multiplications then take 32 codes at a time, and the span's sum is exact.
// A 16-bit input keeps all its bits unless it is over 2^9 times smaller than the largest in its
// span, and no value moves by more than 2^-20 of that largest.
//
// `Simd` has eight lanes, and adds to the vector layer:
//   even_and_odd_bytes(a)  the low bytes of the even words, and those of the odd ones
//   multiply_bytes(a, b)   unsigned bytes times signed ones, with neighbours added in 16 bits
//   multiply_shorts(a, b)  16-bit integers, with neighbours added in 32 bits

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/stage.h"

namespace switchglu::cpu::fixed_point {

inline constexpr int kDigits = 3;
inline constexpr int kDigitBits = 7;
inline constexpr int kDigitLimit = 1 << (kDigitBits - 1);
inline constexpr int kWordColumns = 8;

static_assert(15 * kDigitLimit * kMaxSpan / 2 <= INT16_MAX, "a digit's sums stay in 16 bits");

/// The staged columns of one word of codes, in the place of their floats.
struct StagedWord {
  /// [digit][bytes of the even or the odd columns], which is how a word's low and high nibbles lie.
  std::array<std::array<std::uint32_t, 2>, kDigits> digits;
  float unit;  ///< of the whole span
  float unused;
};
static_assert(sizeof(StagedWord) == kWordColumns * sizeof(float));

/// Rewrites a span of floats as digits, and returns the sum of what they stand for.
template <class Simd>
float stage_span(float* span, int columns) {
  // Compared as integers, so that NaN is the largest.
  std::uint32_t largest = 0;
  for (int i = 0; i < columns; ++i) largest = std::max(largest, bits_of(span[i]) & 0x7FFFFFFF);
  constexpr std::uint32_t kPlaces = kDigits * kDigitBits - 2;  // after the largest's leading bit
  const std::uint32_t exponent = std::max(largest >> 23, kPlaces + 1) - kPlaces;
  const bool finite = largest < kInfinityBits;
  const float unit = float_from_bits(finite ? exponent << 23 : kNanBits);
  const float inverse = float_from_bits((254 - exponent) << 23);

  using Integers = Vector<std::int32_t, kWordColumns>;
  constexpr float kRounder = 0x1.8p23F;  // whose last place is 1
  Integers sums{};
  for (float* word = span; word < span + columns; word += kWordColumns) {
    const Floats<Simd> rounded = load<Simd>(word) * inverse + kRounder;
    Integers rest =
        finite ? reinterpret_cast<Integers>(rounded) - static_cast<std::int32_t>(bits_of(kRounder))
               : Integers{};
    sums += rest;
    StagedWord staged{.digits = {}, .unit = unit, .unused = 0};
    for (int digit = 0; digit < kDigits; ++digit) {
      const Integers carry = digit + 1 < kDigits ? (rest + kDigitLimit) >> kDigitBits : Integers{};
      staged.digits[digit] =
          Simd::even_and_odd_bytes(reinterpret_cast<Words<Simd>>(rest - carry * 2 * kDigitLimit));
      rest = carry;
    }
    std::memcpy(word, &staged, sizeof staged);
  }
  std::int32_t sum = 0;
  for (int lane = 0; lane < kWordColumns; ++lane) sum += sums[lane];
  return static_cast<float>(sum) * unit;
}

/// See `CodecKernels::stage`.
template <class Simd>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  copy_as_floats<Simd>(values, dtype, count, row + first);
  for (int column = first; column < first + count; column += layout.span_columns) {
    row[layout.columns + column / layout.span_columns] =
        stage_span<Simd>(row + column, layout.span_columns);
  }
}

/// Adds a span of the tile at `cursor`, whose rows start at `first_row`, to one token's totals.
template <class Simd>
SWITCHGLU_INLINE void add_tile(const Span& span, Cursor<1> cursor, int first_row,
                               const float* input, BlockRow& totals) {
  using Shorts = Vector<std::int16_t, 2 * Simd::kLanes>;
  constexpr int kVectors = kTileRows / Simd::kLanes;
  constexpr int kWordBytes = 4;
  const auto* staged = reinterpret_cast<const StagedWord*>(input + span.begin);
  const auto* end = reinterpret_cast<const StagedWord*>(input + span.end);
  const Floats<Simd> unit = broadcast<Simd>(load_unaligned<float>(&staged->unit));

  Shorts sums[kVectors][kDigits] = {};
#pragma GCC unroll 1
  for (; staged < end; ++staged, cursor.at += kTileRows * kWordBytes) {
    cursor.prefetch(kCacheLine);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors * kDigits; ++i) {
        const auto words =
            load_unaligned<Words<Simd>>(cursor.row(i % kVectors * Simd::kLanes, kWordBytes));
        const auto digits = load_unaligned<std::uint32_t>(&staged->digits[i / kVectors][odd]);
        sums[i % kVectors][i / kVectors] +=
            Simd::multiply_bytes((words >> (4 * odd)) & 0x0F0F0F0F, Words<Simd>{} + digits);
      }
    }
  }

  const Floats<Simd> x_sum = broadcast<Simd>(input[span.sum_at]);
#pragma GCC unroll 2
  for (int vector = 0; vector < kVectors; ++vector) {
    Words<Simd> sum{};
#pragma GCC unroll 3
    for (int digit = 0; digit < kDigits; ++digit) {
      sum += Simd::multiply_shorts(sums[vector][digit],
                                   Shorts{} + static_cast<std::int16_t>(1 << (digit * kDigitBits)));
    }
    add_sums<Simd>(from_integers<Simd>(sum) * unit, x_sum, span, first_row + vector * Simd::kLanes,
                   totals);
  }
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  for (int token = 0; token < count; ++token) outputs[token] = {};
  for_each_span<Simd, Codec>(
      block, [&](const Span& span, const BlockCursor& cursor) __attribute__((always_inline)) {
        for (int token = 0; token < count; ++token) {
#pragma GCC unroll 4
          for (int row = 0; row < kBlockRows; row += kTileRows) {
            add_tile<Simd>(span, cursor.strip<kTileRows>(row), row, inputs[token], outputs[token]);
          }
        }
      });
  finish<Simd>(block, count, outputs);
}

}  // namespace switchglu::cpu::fixed_point
