#pragma once

// The inner loop of every product. For each row of a block and each of a few tokens,
//
//     total += scale * (code[0] * x[0] + code[1] * x[1] + ...) + offset * (x[0] + x[1] + ...)
//
// over one span of columns. A lane owns a row and adds its columns in order, so the bits are the
// same however many rows and tokens share the registers, and whether the codes are read packed or
// from a panel of floats.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/vector.h"

namespace switchglu::cpu {

using TilePointers = std::array<const std::byte*, kBlockTiles>;

/// One span of a block's weights.
struct Span {
  BlockRow scales;
  BlockRow offsets;
  TilePointers codes;
  std::ptrdiff_t lookahead;  ///< from the bytes being read to those to prefetch
  int first_column;
  int columns;
  int sum_at;  ///< where a staged row holds this span's sum
  bool has_offsets;
};

/// The most tokens whose sums for one tile fit in registers. More would run out of pointers.
template <class Simd>
inline constexpr int kMaxRegisterTokens =
    std::min(6, Simd::kAccumulators / (kTileRows / Simd::kLanes));

/// A *strip* is as many of a block's rows as fit in registers beside this many tokens.
template <class Simd, unsigned kTokens>
inline constexpr int kStripRows =
    std::min<int>(kBlockRows, std::bit_floor(Simd::kAccumulators / kTokens) * Simd::kLanes);

/// Reads the codes of `kRows` rows of a span, a step at a time.
template <class Simd, class Code, int kRows>
class CodeReader {
 public:
  using Decode = Decoder<Simd, Code>;
  static constexpr int kStep = Decode::kStep;

  SWITCHGLU_INLINE CodeReader(const Span& span, int first_row) : lookahead_(span.lookahead) {
    for (int tile = 0; tile < kTiles; ++tile)
      tiles_[tile] = span.codes[first_row / kTileRows + tile];
  }

  /// Column `i` of this step, for the rows of one vector.
  [[nodiscard]] SWITCHGLU_INLINE Floats<Simd> decode(int vector, int i) const {
    const int row = vector * Simd::kLanes;
    return Decode::decode(tiles_[row / kTileRows] + at_ + row % kTileRows * Decode::kWordBytes, i);
  }

  SWITCHGLU_INLINE void prefetch() const {
    for (const std::byte* tile : tiles_) {
      for (int line = 0; line < kStepBytes; line += kCacheLine) {
        __builtin_prefetch(tile + at_ + lookahead_ + line);
      }
    }
  }

  SWITCHGLU_INLINE void next_step() { at_ += kStepBytes; }

 private:
  static_assert(kRows % kTileRows == 0);
  static constexpr int kTiles = kRows / kTileRows;
  static constexpr int kStepBytes = kTileRows * kStep * Code::kBits / 8;

  std::array<const std::byte*, kTiles> tiles_{};
  std::ptrdiff_t at_ = 0;
  std::ptrdiff_t lookahead_;
};

/// Where a span's codes are.
enum class Source : bool { kMemory, kPanel };

/// Adds the span's part of the product to the totals of `kTokens` tokens.
template <class Simd, class Code, int kTokens, Source kSource>
void add_span(const Span& span, const float* const* inputs, BlockRow* totals) {
  constexpr int kRows = kStripRows<Simd, kTokens>;
  constexpr int kVectors = kRows / Simd::kLanes;
  using Reader = CodeReader<Simd, Code, kRows>;

  for (int strip = 0; strip < kBlockRows; strip += kRows) {
    std::array<std::array<Floats<Simd>, kVectors>, kTokens> sums{};
    Reader codes(span, strip);
    const std::ptrdiff_t end = span.first_column + span.columns;
    for (std::ptrdiff_t column = span.first_column; column < end; column += Reader::kStep) {
      if constexpr (kSource == Source::kMemory) codes.prefetch();
#pragma GCC unroll 32
      for (int i = 0; i < Reader::kStep; ++i) {
        // The shorter side is the inner one, since its operands have to stay in registers.
#pragma GCC unroll 32
        for (int n = 0; n < kTokens * kVectors; ++n) {
          const int token = kTokens < kVectors ? n % kTokens : n / kVectors;
          const int vector = kTokens < kVectors ? n / kTokens : n % kVectors;
          sums[token][vector] =
              Simd::fma(codes.decode(vector, i), broadcast<Simd>(inputs[token][column + i]),
                        sums[token][vector]);
        }
      }
      codes.next_step();
    }

#pragma GCC unroll 32
    for (int n = 0; n < kTokens * kVectors; ++n) {
      const int token = n / kVectors;
      const int vector = n % kVectors;
      const int row = strip + vector * Simd::kLanes;
      Floats<Simd> total = load<Simd>(&totals[token][row]);
      if (span.has_offsets) {
        total = Simd::fma(load<Simd>(&span.offsets[row]),
                          broadcast<Simd>(inputs[token][span.sum_at]), total);
      }
      store<Simd>(&totals[token][row],
                  Simd::fma(load<Simd>(&span.scales[row]), sums[token][vector], total));
    }
  }
}

/// `add_span` for between one and `kMost` tokens.
template <class Simd, class Code, int kMost, Source kSource>
SWITCHGLU_INLINE void add_span_upto(const Span& span, const float* const* inputs, int count,
                                    BlockRow* totals) {
  if constexpr (kMost > 1) {
    if (count < kMost) {
      add_span_upto<Simd, Code, kMost - 1, kSource>(span, inputs, count, totals);
      return;
    }
  }
  add_span<Simd, Code, kMost, kSource>(span, inputs, totals);
}

}  // namespace switchglu::cpu
