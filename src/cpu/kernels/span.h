#pragma once

// The inner loop of every product. For each row of a block and each of a few tokens,
//
//     total += scale * (code[0] * x[0] + code[1] * x[1] + ...) + offset * (x[0] + x[1] + ...)
//
// over one span of columns. A lane owns a row and adds its columns in order, so the bits are the
// same however many rows and tokens share the registers, and whether the codes are read packed or
// from a panel of floats.

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/kernels/cursor.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/strip.h"
#include "cpu/kernels/vector.h"

namespace switchglu::cpu {

/// What a span has besides its codes.
struct Span {
  BlockRow scales;
  BlockRow offsets;
  bool has_offsets;
  int begin, end;  ///< columns
  int sum_at;      ///< where a staged row holds this span's sum
};

/// A span's decoded codes, laid out like tiles of float32 weights.
struct alignas(kCacheLine) Panel {
  using Column = std::array<float, kTileRows>;
  std::array<std::array<Column, kMaxSpan>, kBlockTiles> tiles;
};

enum class Mode : std::uint8_t { kStream, kStreamIntoPanel, kFromPanel };

/// Bytes of one column of a tile.
template <class Code>
inline constexpr int kColumnBytes = kTileRows * Code::kBits / 8;

/// totals += scale * sums + offset * the span's sum of x, for the vector of rows at `row`
template <class Simd>
SWITCHGLU_INLINE void add_sums(Floats<Simd> sums, Floats<Simd> x_sum, const Span& span, int row,
                               BlockRow& totals) {
  Floats<Simd> total = load<Simd>(&totals[row]);
  if (span.has_offsets) total = Simd::fma(load<Simd>(&span.offsets[row]), x_sum, total);
  store<Simd>(&totals[row], Simd::fma(load<Simd>(&span.scales[row]), sums, total));
}

template <class Simd, int kRows, int kTokens>
SWITCHGLU_INLINE void add_strip(const Strip<Simd, kRows, kTokens>& strip, int first_row,
                                const Span& span, const float* const* inputs, BlockRow* totals) {
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    const Floats<Simd> x_sum = broadcast<Simd>(span.has_offsets ? inputs[token][span.sum_at] : 0);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; row += Simd::kLanes) {
      add_sums<Simd>(strip.sum(token, row), x_sum, span, first_row + row, totals[token]);
    }
  }
}

/// Adds the span whose codes are at `start` to the totals of `kTokens` tokens.
template <class Simd, class Code, int kTokens, Mode kMode>
SWITCHGLU_INLINE void add_span(const Span& span, const BlockCursor& start,
                               const float* const* inputs, BlockRow* totals, Panel* panel) {
  using Decode = Decoder<Simd, Code>;
  constexpr int kRows = strip_rows<Simd>(kTokens, Decode::kHeld);
  constexpr int kStepBytes = Decode::kStep * kColumnBytes<Code>;
  // A tall strip has no registers left for its words.
  constexpr bool kRereadsWords = Decode::kStep > 1 && Decode::kHeld == 0 && kRows > kTileRows;
  const std::ptrdiff_t columns = span.end - span.begin;
  std::array<const float*, kTokens> x;
  for (int token = 0; token < kTokens; ++token) x[token] = inputs[token] + span.begin;

#pragma GCC unroll 1
  for (int first_row = 0; first_row < kBlockRows; first_row += kRows) {
    Strip<Simd, kRows, kTokens> strip;
    auto cursor = start.strip<kRows>(first_row);
    for (std::ptrdiff_t step = 0; step < columns; step += Decode::kStep) {
      if constexpr (kMode != Mode::kFromPanel) cursor.prefetch(kStepBytes);
      Decode::each_column([&](std::ptrdiff_t i, const auto& decode) __attribute__((always_inline)) {
        if constexpr (kRereadsWords) cursor.at = opaque(cursor.at);
        const auto weights = [&](int row) {
          const Floats<Simd> decoded = decode(cursor.row(row, Decode::kWordBytes));
          if constexpr (kMode == Mode::kStreamIntoPanel) {
            auto& tile = panel->tiles[first_row / kTileRows + row / kTileRows];
            store<Simd>(&tile[step + i][row % kTileRows], decoded);
          }
          return decoded;
        };
        strip.add_column(weights, [&](int token) { return broadcast<Simd>(x[token][step + i]); });
      });
      // One index for all tiles: the compiler would spend a register on each use of each.
      cursor.at = opaque(cursor.at + kStepBytes);
    }
    add_strip(strip, first_row, span, inputs, totals);
  }
}

}  // namespace switchglu::cpu
