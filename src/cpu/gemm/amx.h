#pragma once

// The GEMM for bfloat16 prefill on AMX, whose tile registers hold 16 x 16 words.
//
// A *chunk* of the block's columns is dequantized to bfloat16, the tokens' columns are gathered
// beside it, and both stay in the first-level cache while the unit adds their product to the
// accumulators. A lane of the packed layout follows one row, so two columns side by side are
// already one line of the unit's weight operand:
//
//     weights   [tile][columns / 2][row] of (even column, odd column)
//     tokens    [32 columns][token][column]
//
// `Simd` has 16 lanes, and adds to the vector layer:
//   pack_pairs(even, odd)   returns the top halves of both, in each word
//   Unit                    holds the matrix unit while it lives. Its `add` multiplies two tiles
//                           of a chunk by 16 tokens or by 32.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/common.h"
#include "cpu/gemm/tiled.h"

namespace switchglu::cpu::amx {

inline constexpr std::ptrdiff_t kSide = 16;
inline constexpr int kStepColumns = 2 * kSide;  ///< that one multiplication takes
inline constexpr int kChunkColumns = 128;
inline constexpr int kChunkSteps = kChunkColumns / kStepColumns;

using Line = std::array<std::uint32_t, kSide>;

struct alignas(kCacheLine) Chunk {
  std::array<std::array<Line, kChunkColumns / 2>, kBlockTiles> weights;
  std::array<std::array<Line, kMaxTileM>, kChunkSteps> tokens;
};
static_assert(kSide == kTileRows && kMaxTileM % kSide == 0 && kChunkColumns % kMaxSpan == 0);

/// See `CodecKernels::stage`. A staged row is bfloat16, and zeros fill its last step.
template <class Simd>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  BFloat16* to = reinterpret_cast<BFloat16*>(row) + first;
  visit_float(dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(values);
    int i = 0;
    for (; i + Simd::kLanes <= count; i += Simd::kLanes) {
      store_as<Simd>(to + i, load_as_floats<Simd, T>(from + i));
    }
    for (; i < count; ++i) to[i] = from_float<BFloat16>(to_float(from[i]));
  });
  if (first + count == layout.columns) {
    std::fill(to + count, to + round_up(count, kStepColumns), BFloat16{});
  }
}

/// Dequantizes one tile's part of a span.
template <class Simd, class Codec>
SWITCHGLU_INLINE void dequantize(const Span& span, Cursor<1> cursor, int first_row, Line* lines) {
  using Code = Codec::Element;
  using Decode = Decoder<Simd, Code>;
  constexpr int kColumns = std::max(Decode::kStep, 2);  // in a turn
  // Weights are cut short, after growing by half a last place on average. That is as close as
  // rounding to within a tenth, and one that bfloat16 holds stays as it is.
  constexpr float kGrowth = 1.0028F;
  const Floats<Simd> scale = load<Simd>(&span.scales[first_row]) * kGrowth;
  const Floats<Simd> offset =
      Codec::kHasOffsets ? load<Simd>(&span.offsets[first_row]) * kGrowth : Floats<Simd>{};
  const auto weight = [&](int i) __attribute__((always_inline)) {
    const int in_step = i % Decode::kStep;
    const Floats<Simd> code =
        Decode::column(cursor.row(0, 0) + (i - in_step) * kColumnBytes<Code>, in_step);
    return Simd::fma(code, scale * (1 / Decode::factor(in_step)), offset);
  };
  const auto write = [&](Floats<Simd> even, Floats<Simd> odd) __attribute__((always_inline)) {
    *reinterpret_cast<Words<Simd>*>(lines++) = Simd::pack_pairs(even, odd);
  };

  int left = span.end - span.begin;
#pragma GCC unroll 1
  for (; left >= kColumns; left -= kColumns, cursor.at += kColumns * kColumnBytes<Code>) {
    cursor.prefetch(kColumns * kColumnBytes<Code>);
#pragma GCC unroll 16
    for (int i = 0; i < kColumns; i += 2) write(weight(i), weight(i + 1));
  }
  if (left > 0) write(weight(0), Floats<Simd>{});
}

/// Adds the chunk of `columns` from `first` on to the totals.
template <class Simd>
SWITCHGLU_INLINE void add_chunk(Chunk& chunk, int first, int columns, const float* const* inputs,
                                int count, BlockRow* totals) {
  const int steps = ceil_div(columns, kStepColumns);
  for (auto& lines : chunk.weights) {
    std::fill(lines.begin() + ceil_div(columns, 2), lines.begin() + steps * kSide, Line{});
  }
  for (int token = 0; token < count; ++token) {
    const float* from = inputs[token] + first / 2;
    for (int step = 0; step < steps; ++step, from += kSide) {
      std::memcpy(&chunk.tokens[step][token], from, sizeof(Line));
      __builtin_prefetch(from + kChunkColumns / 2, 0, 2);
    }
  }
  for (int tile = 0; tile < kBlockTiles; tile += 2) {
    for (int token = 0; token < count; token += 2 * kSide) {
      Simd::Unit::add(chunk, steps, tile, token, count - token > kSide, first == 0, totals);
    }
  }
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  [[maybe_unused]] const typename Simd::Unit unit;
  Chunk chunk;
  // The unit takes 16 tokens at a time, and what it makes of those past the last is dropped.
  std::array<BlockRow, kMaxTileM> totals;
  for_each_span<Simd, Codec>(
      block, [&](const Span& span, const BlockCursor& cursor) __attribute__((always_inline)) {
        const int in_chunk = span.begin % kChunkColumns;
#pragma GCC unroll 1
        for (int row = 0; row < kBlockRows; row += kTileRows) {
          dequantize<Simd, Codec>(span, cursor.microtile<kTileRows>(row), row,
                                  &chunk.weights[row / kTileRows][in_chunk / 2]);
        }
        if (span.end % kChunkColumns == 0 || span.end == block.layout.columns) {
          const int first = span.begin - in_chunk;
          add_chunk<Simd>(chunk, first, span.end - first, inputs, count, totals.data());
        }
      });
  finish<Simd>(block, count, totals.data(), outputs);
}

template <class Simd, class... Codec>
consteval CodecTable make_table(TypeList<Codec...> /*codecs*/) {
  return {CodecKernels{stage<Simd>, multiply<Simd, Codec>}...};
}

}  // namespace switchglu::cpu::amx
