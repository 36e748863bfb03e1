#pragma once

// An integer GEMM for small codes. Converting each to a float takes longer than reading it, and
// with VNNI even three byte products cost less than one of floats.
//
// A span of the input becomes fixed point: three signed *digits* for each value, and one power of
// two. Byte multiplications then take four codes in each lane at a time, and their sums are exact.
// No value moves by more than 2^(1 - 3 * kDigitBits) of the largest in its span.
//
// `Simd` adds to the vector layer:
//   kDigitBits                 what its sums have room for
//   kMicroRows, kMicroTokens   those whose sums fill its registers
//   Sums, dot(sums, a, b)      adds each word's unsigned bytes in a times its signed ones in b
//   total(sums)                each word's three digits' sums, combined
//   look_up(table, bytes)      the table's bytes by index

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/gemm/tiled.h"

namespace switchglu::cpu::fixed_point {

inline constexpr int kDigits = 3;
inline constexpr int kWordBytes = 4;

/// Splits a *step* of a row's codes into `kParts` words of unsigned bytes. A code's value is
/// (byte - kBias) * kUnit.
template <class Simd, class Code>
struct Bytes;

template <class Simd, int kBits, int kWord>
struct Bytes<Simd, UnsignedCode<kBits, kWord>> {
  static constexpr int kParts = Decoder<Simd, UnsignedCode<kBits, kWord>>::kStep / 4;
  /// Byte b of part p is column b * kStride + p where codes divide a byte, and else 4p + b.
  static constexpr int kStride = 8 % kBits == 0 ? kParts : 1;
  static constexpr int kLargest = (1 << kBits) - 1;
  static constexpr int kCenter = 1 << (kBits - 1);
  static constexpr int kBias = 0;
  static constexpr float kUnit = 1;

  SWITCHGLU_INLINE static Words<Simd> part(const std::byte* words, int index) {
    if constexpr (8 % kBits == 0) {
      return load_word<Simd, kWord>(words, 0) >> index * kBits & kLargest * 0x01010101U;
    } else {
      // Four codes are moved apart, two by two and then one by one.
      const int word = 4 * kBits * index / kWord;
      const int shift = 4 * kBits * index % kWord;
      Words<Simd> codes = load_word<Simd, kWord>(words, word) >> shift;
      if (shift + 4 * kBits > kWord)
        codes |= load_word<Simd, kWord>(words, word + 1) << (kWord - shift);
      constexpr std::uint32_t kTwo = (1U << 2 * kBits) - 1;
      constexpr std::uint32_t kOne = kLargest * 0x10001U;
      codes = (codes & kTwo) | (codes << (16 - 2 * kBits) & kTwo << 16);
      return (codes & kOne) | (codes << (8 - kBits) & kOne << 8);
    }
  }
};

template <class Simd, HasLevels Code>
struct Bytes<Simd, Code> {
  static constexpr int kParts = 2;
  static constexpr int kStride = 2;
  static constexpr int kBias = -std::ranges::min(Code::kLevels);
  static constexpr int kLargest = kBias + std::ranges::max(Code::kLevels);
  static constexpr int kCenter = kBias;
  static constexpr float kUnit = Code::kUnit;

  SWITCHGLU_INLINE static Words<Simd> part(const std::byte* words, int index) {
    return Simd::look_up(levels_of<Code>(kBias), Bytes<Simd, UnsignedCode<4>>::part(words, index));
  }
};

/// Returns whether a span's sums fit `Simd`'s, both of a digit and of int8.h's centered codes.
template <class Simd, class Codec>
consteval bool sums_fit() {
  using Code = Codec::Element;
  if constexpr (Code::kFamily == CodeFamily::kUnsigned || HasLevels<Code>) {
    using Codes = Bytes<Simd, Code>;
    constexpr int kSumBytes = sizeof(typename Simd::Sums{}[0]);
    const int span = Codec::kHasSuperBlocks ? Codec::kSuperBlock.sub_block
                                            : std::min(Codec::kGroupSizes.back(), kMaxSpan);
    const std::int64_t product =
        std::max(Codes::kLargest << (Simd::kDigitBits - 1), Codes::kCenter * 127);
    return product * span * kSumBytes / kWordBytes < std::int64_t{1} << (8 * kSumBytes - 1);
  }
  return false;
}

/// Returns the bits of the largest magnitude. They compare as integers, so NaN is the largest.
SWITCHGLU_INLINE std::uint32_t abs_max_bits(const float* values, int count) {
  std::uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7FFFFFFF);
  return largest;
}

inline constexpr int kRun = 16;

/// Stores a run of an input's columns as bytes, in the order of the parts of `Codes`.
template <class Codes>
SWITCHGLU_INLINE void store_bytes(const Vector<std::int32_t, kRun>& values, std::byte* to) {
  constexpr int kStride = Codes::kStride;
  using Run = Vector<std::int8_t, kRun>;
  // GCC narrows by more than a half one lane at a time.
  const auto halves = __builtin_convertvector(values, Vector<std::int16_t, kRun>);
  const Run bytes = __builtin_convertvector(halves, Run);
  const Run dealt = [&]<int... kAt>(std::integer_sequence<int, kAt...>) {
    return __builtin_shufflevector(
        bytes, bytes, (kAt - kAt % (4 * kStride) + kAt % 4 * kStride + kAt / 4 % kStride)...);
  }(std::make_integer_sequence<int, kRun>());
  std::memcpy(to, &dealt, kRun);
}

/// A staged span lies in the room of its floats: each digit's bytes in the order of the parts, and
/// at the end the power of two. Returns the sum of what the digits stand for.
template <class Simd, class Code>
float stage_span(const float* values, int columns, float* span) {
  const std::uint32_t largest = abs_max_bits(values, columns);
  constexpr std::uint32_t kPlaces = kDigits * Simd::kDigitBits - 2;  // after its leading bit
  const std::uint32_t exponent = std::max(largest >> 23, kPlaces + 2) - kPlaces;
  // Leaves room for the carries into the top digit.
  const std::uint32_t carries = (largest & 0x7FFFFF) >= 0x7C0000 ? 1 : 0;
  const bool finite = largest < kInfinityBits;
  const float unit = float_from_bits(finite ? (exponent + carries) << 23 : kNanBits);
  const float inverse = float_from_bits((254 - exponent - carries) << 23);

  std::array<std::int32_t, kMaxSpan> rests;
  std::int32_t sum = 0;
  for (int i = 0; i < columns; ++i) {
    const float scaled = finite ? values[i] * inverse : 0;
    rests[i] = static_cast<std::int32_t>(__builtin_rintf(scaled));
    sum += rests[i];
  }
  for (int first = 0; first < columns; first += kRun) {
    Vector<std::int32_t, kRun> rest;
    std::memcpy(&rest, &rests[first], sizeof rest);
    for (int digit = 0; digit < kDigits; ++digit) {
      const auto carry = (rest + (1 << (Simd::kDigitBits - 1))) >> Simd::kDigitBits;
      store_bytes<Bytes<Simd, Code>>(
          rest - carry * (1 << Simd::kDigitBits),
          reinterpret_cast<std::byte*>(span) + std::ptrdiff_t{digit} * columns + first);
      rest = carry;
    }
  }
  span[columns - 1] = unit * Bytes<Simd, Code>::kUnit;
  return static_cast<float>(sum) * unit;
}

/// Calls `visit(floats, columns, offset)` for each span of `count` values, converted to float32.
template <class Simd, class Visit>
SWITCHGLU_INLINE void for_each_input_span(const Layout& layout, const void* values, DType dtype,
                                          int count, const Visit& visit) {
  const int columns = layout.span_columns;
  std::array<float, kMaxSpan> floats;
  for (int done = 0; done < count; done += columns) {
    copy_as_floats<Simd>(static_cast<const std::byte*>(values) + done * size_of(dtype), dtype,
                         columns, floats.data());
    visit(floats.data(), columns, done);
  }
}

/// See `CodecKernels::stage`.
template <class Simd, class Codec>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  for_each_input_span<Simd>(
      layout, values, dtype, count, [&](const float* floats, int columns, int done) {
        row[layout.columns + (first + done) / columns] =
            stage_span<Simd, typename Codec::Element>(floats, columns, row + first + done);
      });
}

/// Adds a span of the microtile at `cursor`, whose rows start at `first_row`, to some tokens'
/// totals. The first tokens of a batch read packed codes and prefetch. The others read whole bytes.
template <class Simd, class Code, int kTokens, bool kIsFirst>
SWITCHGLU_INLINE void add_microtile(const Span& span, Cursor<Simd::kMicroRows / kTileRows> cursor,
                                    int first_row, const float* const* inputs, BlockRow* totals) {
  using Codes = Bytes<Simd, Code>;
  using Read = std::conditional_t<kIsFirst, Code, UnsignedCode<8>>;
  constexpr int kParts = Bytes<Simd, Read>::kParts;
  constexpr int kVectors = Simd::kMicroRows / Simd::kLanes;
  const std::ptrdiff_t columns = span.end - span.begin;
  std::array<const std::byte*, kTokens> digits;
  for (int token = 0; token < kTokens; ++token) {
    digits[token] = reinterpret_cast<const std::byte*>(inputs[token] + span.begin);
  }

  typename Simd::Sums sums[kTokens][kVectors][kDigits] = {};
#pragma GCC unroll 1
  for (std::ptrdiff_t left = columns; left > 0; left -= std::ptrdiff_t{kParts} * kWordBytes) {
    if constexpr (kIsFirst) cursor.prefetch(kCacheLine);
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      std::array<Words<Simd>, kVectors> codes;
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        codes[vector] =
            Bytes<Simd, Read>::part(cursor.row(vector * Simd::kLanes, kWordBytes), part);
      }
#pragma GCC unroll 6
      for (int i = 0; i < kTokens * kDigits; ++i) {
        const int token = i / kDigits;
        const int digit = i % kDigits;
        const Words<Simd> four =
            Words<Simd>{} + load_unaligned<std::uint32_t>(digits[token] + digit * columns);
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[token][vector][digit] = Simd::dot(sums[token][vector][digit], codes[vector], four);
        }
      }
      for (const std::byte*& next : digits) next += kWordBytes;
    }
    cursor.at = opaque(cursor.at + kTileRows * kWordBytes);
  }

#pragma GCC unroll 2
  for (int token = 0; token < kTokens; ++token) {
    const Floats<Simd> unit = broadcast<Simd>(inputs[token][span.end - 1]);
    const Floats<Simd> x_sum = broadcast<Simd>(inputs[token][span.sum_at]);
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      Floats<Simd> sum = Simd::total(sums[token][vector]) * unit;
      if constexpr (Codes::kBias != 0) sum -= x_sum * (Codes::kBias * Codes::kUnit);
      add_sums<Simd>(sum, x_sum, span, first_row + vector * Simd::kLanes, totals[token]);
    }
  }
}

/// A span's codes, a byte each, laid out like 8-bit ones.
struct alignas(kCacheLine) BytePanel {
  std::array<std::array<std::byte, std::size_t{kMaxSpan} * kTileRows>, kBlockTiles> tiles;
};

/// Returns a cursor at such bytes for the span at `cursor`, in the panel unless they are so
/// already.
template <class Simd, class Code>
SWITCHGLU_INLINE BlockCursor unpack(const Span& span, BlockCursor cursor, BytePanel& panel) {
  using Codes = Bytes<Simd, Code>;
  if constexpr (Codes::kParts == 1) return cursor;
  BlockCursor bytes;
  for (int tile = 0; tile < kBlockTiles; ++tile) bytes.tiles[tile] = panel.tiles[tile].data();
  const std::ptrdiff_t end = std::ptrdiff_t{span.end - span.begin} * kTileRows;
  for (std::ptrdiff_t at = 0; at < end; at += std::ptrdiff_t{Codes::kParts} * kCacheLine,
                      cursor.at += 4 * Codes::kParts * kColumnBytes<Code>) {
#pragma GCC unroll 8
    for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
      const std::byte* words = cursor.row(row, Decoder<Simd, Code>::kWordBytes);
      std::byte* to =
          &panel.tiles[row / kTileRows][at + std::ptrdiff_t{row} % kTileRows * kWordBytes];
#pragma GCC unroll 8
      for (int part = 0; part < Codes::kParts; ++part, to += kCacheLine) {
        *reinterpret_cast<Words<Simd>*>(to) = Codes::part(words, part);
      }
    }
  }
  return bytes;
}

/// Each count of tokens that go first is a function of its own, because it needs every register.
template <class Simd, class Codec, int kFirst>
[[gnu::noinline]] void add_block(const Block& block, const float* const* inputs, int count,
                                 BlockRow* totals) {
  using Code = Codec::Element;
  BytePanel panel;
  for_each_span<Simd, Codec>(
      block, [&](const Span& span, const BlockCursor& cursor) __attribute__((always_inline)) {
        const auto add = [&]<int kTokens, bool kIsFirst>(const BlockCursor& from,
                                                         int token) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int row = 0; row < kBlockRows; row += Simd::kMicroRows) {
            add_microtile<Simd, Code, kTokens, kIsFirst>(
                span, from.microtile<Simd::kMicroRows>(row), row, inputs + token, totals + token);
          }
        };
        add.template operator()<kFirst, true>(cursor, 0);
        if (count == kFirst) return;
        const BlockCursor bytes = unpack<Simd, Code>(span, cursor, panel);
        for (int token = kFirst; token < count; token += Simd::kMicroTokens) {
          add.template operator()<Simd::kMicroTokens, false>(bytes, token);
        }
      });
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  for (int token = 0; token < count; ++token) outputs[token] = {};
  visit_count<Simd::kMicroTokens>((count - 1) % Simd::kMicroTokens + 1, [&](auto first) {
    add_block<Simd, Codec, first>(block, inputs, count, outputs);
  });
  finish<Simd>(block, count, outputs, outputs);
}

/// Returns `kernels_for(codec)` for each codec whose codes fit `Simd`'s byte products.
template <class Simd, class... Codec, class KernelsFor>
consteval CodecTable table_of(TypeList<Codec...> /*codecs*/, KernelsFor kernels_for) {
  const auto entry = [&]<class One>(One codec) -> CodecKernels {
    if constexpr (sums_fit<Simd, One>()) {
      return kernels_for(codec);
    } else {
      return {};
    }
  };
  return {entry(Codec{})...};
}

template <class Simd>
consteval CodecTable make_table(Codecs codecs) {
  return table_of<Simd>(codecs, []<class Codec>(Codec) {
    // Moving other codes apart takes as long as converting them to floats.
    if constexpr (8 % Codec::Element::kBits == 0) {
      return CodecKernels{stage<Simd, Codec>, multiply<Simd, Codec>};
    } else {
      return CodecKernels{};
    }
  });
}

}  // namespace switchglu::cpu::fixed_point
