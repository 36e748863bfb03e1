#pragma once

// The int8 GEMM behind `act_bits=8` (W2A8 to W8A8), built on the helpers of fixed_point.h.
// Each span of the input is quantized to int8 under one scale, as ggml's Q8 blocks are. The codes
// are unpacked to a panel of bytes once, and the tokens pass over that in a register-blocked GEMM.
//
// Byte multiplications take unsigned codes, so a sum starts at -center * (the sum of the int8
// values), and ends as that of the centered codes. On AVX2 this lets a whole span stay in 16 bits:
// the sum may wrap around on its way, but it ends in range.
//
// `Simd` adds to what fixed_point.h asks:
//   kInt8Tokens   the tokens whose sums fill its registers
//   widen_sums    each word's sums, as one integer

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/gemm/fixed_point.h"

namespace switchglu::cpu::int8 {

using fixed_point::Bytes;
using fixed_point::kRun;
using fixed_point::kWordBytes;

/// A staged span is its int8 values, in the order of the codes' parts, and then this.
struct alignas(16) SpanTail {
  float scale;
  float sum;            ///< of the quantized values, so that the offsets cancel the codes exactly
  std::uint32_t start;  ///< of each word's sums
};

template <class Simd, class Code>
void stage_span(const float* values, int columns, std::byte* span) {
  using Codes = Bytes<Simd, Code>;
  constexpr std::uint32_t kLeastBits = 27 << 23;  // 2^-100, whose inverse is finite
  const std::uint32_t largest = std::max(fixed_point::abs_max_bits(values, columns), kLeastBits);
  const bool finite = largest < kInfinityBits;
  const float inverse = 127 / float_from_bits(largest);

  std::array<std::int32_t, kMaxSpan> quantized;
  for (int i = 0; i < columns; ++i) {
    quantized[i] = static_cast<std::int32_t>(__builtin_rintf(finite ? values[i] * inverse : 0));
  }
  Vector<std::int32_t, kRun> integer_sums{};
  for (int first = 0; first < columns; first += kRun) {
    Vector<std::int32_t, kRun> run;
    std::memcpy(&run, &quantized[first], sizeof run);
    fixed_point::store_bytes<Codes>(run, span + first);
    integer_sums += run;
  }

  std::int32_t total = 0;
  std::array<std::uint32_t, 2> halves{};  // of a word: its bytes 0 and 1, and its bytes 2 and 3
#pragma GCC unroll 16
  for (int i = 0; i < kRun; ++i) {
    total += integer_sums[i];
    halves[i / Codes::kStride / 2 % 2] -= Codes::kCenter * integer_sums[i];
  }
  constexpr bool kHasShortSums = sizeof(typename Simd::Sums{}[0]) == 2;
  const float step = finite ? float_from_bits(largest) / 127 : float_from_bits(kNanBits);
  const SpanTail tail{
      .scale = step * Codes::kUnit,
      .sum = step * static_cast<float>(total),
      .start = kHasShortSums ? (halves[0] & 0xFFFF) | halves[1] << 16 : halves[0] + halves[1]};
  std::memcpy(span + columns, &tail, sizeof tail);
}

/// Returns where the span from `column` on lies in a staged row.
template <class Simd>
SWITCHGLU_INLINE std::ptrdiff_t span_start(int column, int span_columns) {
  return column + std::ptrdiff_t{column / span_columns} * static_cast<int>(sizeof(SpanTail));
}

/// See `CodecKernels::stage`.
template <class Simd, class Codec>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  fixed_point::for_each_input_span<Simd>(
      layout, values, dtype, count, [&](const float* floats, int columns, int done) {
        stage_span<Simd, typename Codec::Element>(
            floats, columns,
            reinterpret_cast<std::byte*>(row) + span_start<Simd>(first + done, columns));
      });
}

/// Adds a span of one microtile to `kTokens` tokens' totals. The span lies `at` bytes into each
/// input, and its offsets are those of the centered codes.
template <class Simd, int kTokens>
SWITCHGLU_INLINE void add_microtile(const Span& span, Cursor<Simd::kMicroRows / kTileRows> bytes,
                                    int first_row, const float* const* inputs, std::ptrdiff_t at,
                                    BlockRow* totals) {
  constexpr int kVectors = Simd::kMicroRows / Simd::kLanes;
  const std::ptrdiff_t end = at + span.end - span.begin;
  const auto input = [&](int token) { return reinterpret_cast<const std::byte*>(inputs[token]); };
  const auto tail = [&](int token) {
    return reinterpret_cast<const SpanTail*>(input(token) + end);
  };

  typename Simd::Sums sums[kTokens][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        reinterpret_cast<Simd::Sums>(Words<Simd>{} + tail(i / kVectors)->start);
  }
#pragma GCC unroll 2
  do {
    std::array<Words<Simd>, kVectors> codes;
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      codes[vector] = load_unaligned<Words<Simd>>(bytes.row(vector * Simd::kLanes, kWordBytes));
    }
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) {
      const Words<Simd> four = Words<Simd>{} + load_unaligned<std::uint32_t>(input(token) + at);
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[token][vector] = Simd::dot(sums[token][vector], codes[vector], four);
      }
    }
    bytes.at += kTileRows * kWordBytes;
    at += kWordBytes;
  } while (at < end);

#pragma GCC unroll 6
  for (int token = 0; token < kTokens; ++token) {
    const Floats<Simd> scale = broadcast<Simd>(tail(token)->scale);
    const Floats<Simd> x_sum = broadcast<Simd>(tail(token)->sum);
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      add_sums<Simd>(from_integers<Simd>(Simd::widen_sums(sums[token][vector])) * scale, x_sum,
                     span, first_row + vector * Simd::kLanes, totals[token]);
    }
  }
}

/// Adds a span whose codes are bytes to the totals of any number of tokens. It serves every codec.
template <class Simd>
[[gnu::noinline]] void add_panel(const Span& span, const BlockCursor& bytes,
                                 const float* const* inputs, std::ptrdiff_t at, int count,
                                 BlockRow* totals) {
  for (int first = 0; first < count; first += Simd::kInt8Tokens) {
    visit_count<Simd::kInt8Tokens>(count - first, [&](auto tokens) {
#pragma GCC unroll 1
      for (int row = 0; row < kBlockRows; row += Simd::kMicroRows) {
        add_microtile<Simd, tokens>(span, bytes.microtile<Simd::kMicroRows>(row), row,
                                    inputs + first, at, totals + first);
      }
    });
  }
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  using Code = Codec::Element;
  for (int token = 0; token < count; ++token) outputs[token] = {};
  fixed_point::BytePanel panel;
  for_each_span<Simd, Codec>(block, [&](Span span, const BlockCursor& cursor) {
    const int columns = span.end - span.begin;
    cursor.prefetch(columns * kColumnBytes<Code>);
    // Where the middle code is zero, centering leaves no offset.
    span.has_offsets =
        Codec::kHasOffsets && Codec::kSuperBlock.middle != Bytes<Simd, Code>::kCenter;
    for (int row = 0; span.has_offsets && row < kBlockRows; row += Simd::kLanes) {
      store<Simd>(&span.offsets[row], Simd::fma(load<Simd>(&span.scales[row]),
                                                broadcast<Simd>(Bytes<Simd, Code>::kCenter),
                                                load<Simd>(&span.offsets[row])));
    }
    add_panel<Simd>(span, fixed_point::unpack<Simd, Code>(span, cursor, panel), inputs,
                    span_start<Simd>(span.begin, columns), count, outputs);
  });
  finish<Simd>(block, count, outputs, outputs);
}

template <class Simd>
consteval CodecTable make_table(Codecs codecs) {
  return fixed_point::table_of<Simd>(codecs, []<class Codec>(Codec) {
    return CodecKernels{stage<Simd, Codec>, multiply<Simd, Codec>};
  });
}

}  // namespace switchglu::cpu::int8
