#pragma once

// A block of weights times a batch of tokens, a span at a time. A few tokens *stream*: codes are
// decoded in registers on their way from memory. More share a *panel*: the span is decoded once,
// into floats that stay in the first-level cache while the tokens pass over them.

#include <algorithm>
#include <array>
#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/kernels/span.h"
#include "cpu/kernels/vector.h"

namespace switchglu::cpu {

/// How far each tile is prefetched ahead of its reads.
inline constexpr std::ptrdiff_t kPrefetchBytes = 768;

template <class Simd>
inline constexpr int kMaxStreamTokens = std::min(4, kMaxRegisterTokens<Simd>);

/// A span's codes, laid out as tiles of float32 weights.
struct alignas(kCacheLine) Panel
    : std::array<std::array<float, std::size_t{kMaxSpan} * kTileRows>, kBlockTiles> {};

template <class Simd, class Code>
void decode_span(const Span& span, Panel& panel) {
  using Reader = CodeReader<Simd, Code, kTileRows>;
  const int columns = span.columns;
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    Reader codes(span, tile * kTileRows);
    float* out = panel[tile].data();
    for (int column = 0; column < columns; column += Reader::kStep) {
      codes.prefetch();
#pragma GCC unroll 32
      for (int i = 0; i < Reader::kStep; ++i) {
#pragma GCC unroll 4
        for (int vector = 0; vector < kTileRows / Simd::kLanes; ++vector) {
          store<Simd>(out, codes.decode(vector, i));
          out += Simd::kLanes;
        }
      }
      codes.next_step();
    }
  }
}

/// `add_span` for any number of tokens, with the codes taken from the panel.
template <class Simd>
void add_panel(Span& span, const Panel& panel, const float* const* inputs, int count,
               BlockRow* totals) {
  constexpr int kTokens = kMaxRegisterTokens<Simd>;
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    span.codes[tile] = reinterpret_cast<const std::byte*>(panel[tile].data());
  }
  for (int first = 0; first < count; first += kTokens) {
    add_span_upto<Simd, FloatCode<float>, kTokens, Source::kPanel>(span, inputs + first,
                                                                   count - first, totals + first);
  }
}

/// Reads the scales or the offsets that each tile has at byte `at`.
template <class Simd, class Codec>
SWITCHGLU_INLINE void load_factors(const TilePointers& tiles, std::ptrdiff_t at, DType dtype,
                                   BlockRow& factors) {
  visit_scale_type(typename Codec::ScaleTypes{}, dtype, [&]<class T>(T) {
#pragma GCC unroll 16
    for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
      const std::byte* from = tiles[row / kTileRows] + at + row % kTileRows * sizeof(T);
      store<Simd>(&factors[row], load_as_floats<Simd, T>(from));
    }
  });
}

/// total = total * global scale + bias
template <class Simd>
void finish(const Block& block, int count, BlockRow* totals) {
  const auto scale = load_unaligned<float>(block.expert + block.layout.global_scale_at);
  const auto* biases = reinterpret_cast<const float*>(block.expert + block.layout.bias_at);
  for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
    const int in_matrix = block.index * kBlockRows + row;
    const Floats<Simd> bias = block.spec.has_bias ? load<Simd>(biases + in_matrix) : Floats<Simd>{};
    for (int token = 0; token < count; ++token) {
      store<Simd>(&totals[token][row], load<Simd>(&totals[token][row]) * scale + bias);
    }
  }
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  using Code = typename Codec::Code;
  const Layout& layout = block.layout;
  const Format& format = block.spec.format;

  // A short block repeats its last tile.
  TilePointers tiles;
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    const int in_matrix = std::min(block.index * kBlockTiles + tile, layout.tiles - 1);
    tiles[tile] = block.expert + in_matrix * layout.tile_bytes;
  }
  for (int token = 0; token < count; ++token) outputs[token] = {};

  Panel panel;
  Span span;
  span.has_offsets = Codec::kHasOffsets;
  span.sum_at = layout.columns;
  if constexpr (!kIsScaled<Codec>) span.scales.fill(1);

  std::ptrdiff_t at = 0;
  for (int group = 0; group < layout.columns; group += layout.group_columns) {
    if constexpr (kIsScaled<Codec>) {
      load_factors<Simd, Codec>(tiles, at, format.scale_type, span.scales);
    }
    if constexpr (Codec::kHasOffsets) {
      load_factors<Simd, Codec>(tiles, at + layout.offsets_at, format.offset_type, span.offsets);
    }
    at += layout.codes_at;

    for (int column = 0; column < layout.group_columns; column += kMaxSpan) {
      span.first_column = group + column;
      span.columns = std::min(+kMaxSpan, layout.group_columns - column);
      // Near its end, a tile prefetches for the one that takes its place in the next block.
      const bool is_near_end = at + kPrefetchBytes >= layout.tile_bytes;
      span.lookahead = kPrefetchBytes + (is_near_end ? (kBlockTiles - 1) * layout.tile_bytes : 0);
      for (int tile = 0; tile < kBlockTiles; ++tile) {
        span.codes[tile] = tiles[tile] + at;
        __builtin_prefetch(span.codes[tile] + span.lookahead - kCacheLine);
      }

      if (count <= kMaxStreamTokens<Simd>) {
        add_span_upto<Simd, Code, kMaxStreamTokens<Simd>, Source::kMemory>(span, inputs, count,
                                                                           outputs);
      } else {
        decode_span<Simd, Code>(span, panel);
        add_panel<Simd>(span, panel, inputs, count, outputs);
      }
      at += span.columns * (kTileRows * Code::kBits / 8);
      ++span.sum_at;
    }
  }
  finish<Simd>(block, count, outputs);
}

}  // namespace switchglu::cpu
