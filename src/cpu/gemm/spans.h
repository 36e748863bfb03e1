#pragma once

// The walk through a block of packed weights, which every GEMM kernel shares. It prefetches, turns
// each scheme of scales into floats, and expands a grid's indices, so that a kernel's main loop
// sees only spans of element codes.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/isa/vector.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

/// The same place in each of several tiles.
template <int kTiles>
struct Cursor {
  std::array<const std::byte*, kTiles> tiles = {};
  std::ptrdiff_t at = 0;
  std::ptrdiff_t lookahead = 0;  ///< from the bytes being read to those to prefetch
  bool stops_in_l2 = false;      ///< see `Layout`

  /// Returns where a row's element is, if the cursor is at sixteen of them.
  [[nodiscard]] SWITCHGLU_INLINE const std::byte* row(int row, std::ptrdiff_t element_bytes) const {
    return tiles[row / kTileRows] + at + row % kTileRows * element_bytes;
  }

  template <int kRows>
  [[nodiscard]] SWITCHGLU_INLINE Cursor<kRows / kTileRows> microtile(int first_row) const {
    Cursor<kRows / kTileRows> part{.at = at, .lookahead = lookahead, .stops_in_l2 = stops_in_l2};
    for (int i = 0; i < kRows / kTileRows; ++i) part.tiles[i] = tiles[first_row / kTileRows + i];
    return part;
  }

  SWITCHGLU_INLINE void prefetch(int bytes) const {
    stops_in_l2 ? prefetch_to<2>(bytes) : prefetch_to<3>(bytes);
  }

  template <int kLocality>
  SWITCHGLU_INLINE void prefetch_to(int bytes) const {
    for (const std::byte* tile : tiles) {
      for (int line = 0; line < bytes; line += kCacheLine) {
        __builtin_prefetch(tile + at + lookahead + line, 0, kLocality);
      }
    }
  }
};

using BlockCursor = Cursor<kBlockTiles>;

/// What a span has besides its codes.
struct Span {
  BlockRow scales;
  BlockRow offsets;
  bool has_offsets;
  int begin, end;  ///< columns
  int sum_at;      ///< where a staged row holds this span's sum
};

/// Bytes of one column of a tile.
template <class Code>
inline constexpr int kColumnBytes = kTileRows * Code::kBits / 8;

/// Reads a group's scales or offsets, which are `skip` bytes past the cursor.
template <class Simd, class Codec>
SWITCHGLU_INLINE void load_factors(const BlockCursor& cursor, int skip, DType dtype,
                                   BlockRow& factors) {
  visit_scale_type(typename Codec::ScaleTypes{}, dtype, [&]<class T>(T) {
#pragma GCC unroll 16
    for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
      store<Simd>(&factors[row], load_as_floats<Simd, T>(cursor.row(row, sizeof(T)) + skip));
    }
  });
}

/// Sets a group's offsets from its scales and its zero points.
template <class Simd>
SWITCHGLU_INLINE void load_zero_points(const BlockCursor& cursor, const Layout& layout,
                                       Span& span) {
  constexpr int kWordRows = 8;
  const auto lanes = []<std::uint32_t... kLane>(std::integer_sequence<std::uint32_t, kLane...>) {
    return Words<Simd>{kLane...};
  }(std::make_integer_sequence<std::uint32_t, Simd::kLanes>());
#pragma GCC unroll 16
  for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
    Words<Simd> points = Words<Simd>{} + kSymmetricZeroPoint;
    if (layout.has_zero_points()) {
      const std::byte* words = cursor.row(row, 0) + layout.offsets_at;
      const Words<Simd> rows = lanes + static_cast<std::uint32_t>(row % kTileRows);
      const Words<Simd> low = Words<Simd>{} + load_unaligned<std::uint32_t>(words);
      const Words<Simd> high = Words<Simd>{} + load_unaligned<std::uint32_t>(words + 4);
      points = (rows < kWordRows ? low : high) >> rows % kWordRows * 4 & 15;
    }
    store<Simd>(&span.offsets[row], -load<Simd>(&span.scales[row]) * from_integers<Simd>(points));
  }
}

/// The headers of one super-block in each of a block's rows. See formats/super_block.h.
template <class Simd, SuperBlock kBlock>
class SuperBlockRows {
 public:
  SWITCHGLU_INLINE void read(const BlockCursor& cursor) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const std::byte* words = cursor.row(v * Simd::kLanes, 4);
#pragma GCC unroll 3
      for (std::ptrdiff_t i = 0; i < kBlock.words; ++i)
        headers_[v][i] = load_unaligned<Words<Simd>>(words + i * kCacheLine);
      d_[v] = widen_low_halves(headers_[v][0]);
      if constexpr (kBlock.has_minimums) dmin_[v] = widen_low_halves(headers_[v][0] >> 16);
    }
  }

  SWITCHGLU_INLINE void expand(int sub_block, Span& span) const {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Floats<Simd> scale =
          d_[v] * from_integers<Simd>(kBlock.scale_of(headers_[v], sub_block));
      store<Simd>(&span.scales[v * Simd::kLanes], scale);
      if constexpr (kBlock.has_minimums) {
        store<Simd>(&span.offsets[v * Simd::kLanes],
                    -dmin_[v] * from_integers<Simd>(kBlock.minimum_of(headers_[v], sub_block)));
      } else if constexpr (kBlock.middle != 0) {
        store<Simd>(&span.offsets[v * Simd::kLanes], scale * static_cast<float>(-kBlock.middle));
      }
    }
  }

  /// Returns the word with the high bits of a grid's indices, for the vector of rows at `row`.
  [[nodiscard]] SWITCHGLU_INLINE Words<Simd> indices(int row) const {
    return headers_[row / Simd::kLanes][kBlock.indices_at / 32];
  }

 private:
  static constexpr int kVectors = kBlockRows / Simd::kLanes;

  SWITCHGLU_INLINE static Floats<Simd> widen_low_halves(Words<Simd> words) {
    const auto halves = __builtin_convertvector(words, Vector<std::uint16_t, Simd::kLanes>);
    return load_as_floats<Simd, Float16>(&halves);
  }

  std::array<Floats<Simd>, kVectors> d_, dmin_;
  std::array<SuperBlock::Header<Words<Simd>>, kVectors> headers_;
};

/// A super-block's element codes, laid out like 4-bit ones.
struct alignas(kCacheLine) GridPanel {
  std::array<std::array<std::byte, std::size_t{SuperBlock::kColumns} * kTileRows / 2>, kBlockTiles>
      tiles;
};

/// Expands the super-block whose codes are at `cursor`. See formats/grid.h.
template <class Simd, class Codec>
[[gnu::noinline]] void expand_grid(const BlockCursor& cursor,
                                   const SuperBlockRows<Simd, Codec::kSuperBlock>& headers,
                                   GridPanel& panel) {
  using Code = Codec::Code;
  const auto look_up = [](const std::uint16_t* table,
                          Words<Simd> indices) __attribute__((always_inline)) {
    if constexpr (requires { Simd::template look_up_halves<Code::kPoints>(table, indices); }) {
      return Simd::template look_up_halves<Code::kPoints>(table, indices);
    } else {
      for (int lane = 0; lane < Simd::kLanes; ++lane)
        indices[lane] = look_up_halves(table, indices[lane]);
      return indices;
    }
  };
  cursor.prefetch(SuperBlock::kColumns * kColumnBytes<Code>);
#pragma GCC unroll 1
  for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
    const std::byte* from = cursor.row(row, 4);
    std::byte* to = &panel.tiles[row / kTileRows][row % kTileRows * 4L];
#pragma GCC unroll 1
    for (int run = 0; run < SuperBlock::kColumns / Code::kRunWeights; ++run) {
      std::array<Words<Simd>, Code::kBits> words;
#pragma GCC unroll 3
      for (Words<Simd>& word : words) {
        word = load_unaligned<Words<Simd>>(std::exchange(from, from + kCacheLine));
      }
      const Words<Simd> high =
          Code::high_bits(headers.indices(row), Codec::kSuperBlock.indices_at, run);
#pragma GCC unroll 4
      for (int vector = 0; vector < 4; ++vector, to += kCacheLine) {
        *reinterpret_cast<Words<Simd>*>(to) = Code::expand(words.data(), high, vector, look_up);
      }
    }
  }
}

/// Visits the spans of the super-block at the cursor, which starts at column `first`.
template <class Simd, class Codec, class Visitor>
SWITCHGLU_INLINE void visit_super_block(BlockCursor& cursor, const Layout& layout, int first,
                                        Span& span, const Visitor& visitor) {
  constexpr int kSpan = Codec::kSuperBlock.sub_block;
  SuperBlockRows<Simd, Codec::kSuperBlock> headers;
  cursor.prefetch(kTileRows * Codec::kSuperBlock.header_bytes());
  headers.read(cursor);
  cursor.at += layout.codes_at;
  [[maybe_unused]] GridPanel panel;
  if constexpr (Codec::kHasGrid) expand_grid<Simd, Codec>(cursor, headers, panel);

  for (int column = 0; column < SuperBlock::kColumns; column += kSpan, ++span.sum_at) {
    span.begin = first + column;
    span.end = span.begin + kSpan;
    headers.expand(column / kSpan, span);
    if constexpr (Codec::kHasGrid) {
      BlockCursor expanded{.at = column * kColumnBytes<typename Codec::Element>};
      for (int tile = 0; tile < kBlockTiles; ++tile)
        expanded.tiles[tile] = panel.tiles[tile].data();
      visitor(span, expanded);
    } else {
      visitor(span, cursor);
    }
    cursor.at += std::ptrdiff_t{kSpan} * kColumnBytes<typename Codec::Code>;
  }
}

/// Gives the span the scales and offsets of the group at the cursor.
template <class Simd, class Codec>
SWITCHGLU_INLINE void load_group(const BlockCursor& cursor, const Layout& layout,
                                 const Format& format, Span& span) {
  cursor.prefetch(kCacheLine);
  if (layout.codes_at > kCacheLine) cursor.prefetch(2 * kCacheLine);
  load_factors<Simd, Codec>(cursor, 0, format.scale_type, span.scales);
  if constexpr (Codec::kHasZeroPoints) {
    load_zero_points<Simd>(cursor, layout, span);
  } else if constexpr (Codec::kHasOffsets) {
    load_factors<Simd, Codec>(cursor, layout.offsets_at, format.offset_type, span.offsets);
  }
}

/// Calls `visitor(span, cursor)` for a block's spans in turn, with the cursor at their element
/// codes.
template <class Simd, class Codec, class Visitor>
SWITCHGLU_INLINE void for_each_span(const Block& block, const Visitor& visitor) {
  const Layout layout = block.layout;
  [[maybe_unused]] const Format format = block.spec.format;

  BlockCursor cursor{.stops_in_l2 = layout.prefetch_stops_in_l2};
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    cursor.tiles[tile] = block.expert + block.tile(tile) * layout.tile_bytes;
  }
  const std::ptrdiff_t to_next_block = block.next - (cursor.tiles[0] + layout.tile_bytes);
  Span span;
  span.has_offsets = Codec::kHasOffsets;
  span.sum_at = layout.columns;
  if constexpr (!Codec::kIsScaled) span.scales.fill(1);

  // Near its end, a tile prefetches for its counterpart in the next block.
  const auto look_ahead = [&] {
    const bool is_near_end = cursor.at + layout.prefetch_bytes >= layout.tile_bytes;
    cursor.lookahead = layout.prefetch_bytes + (is_near_end ? to_next_block : 0);
  };
  __builtin_prefetch(block.expert + layout.global_scale_at);

  for (int group = 0; group < layout.columns; group += layout.group_columns) {
    look_ahead();
    if constexpr (Codec::kHasSuperBlocks) {
      visit_super_block<Simd, Codec>(cursor, layout, group, span, visitor);
    } else {
      if constexpr (Codec::kIsScaled) load_group<Simd, Codec>(cursor, layout, format, span);
      cursor.at += layout.codes_at;
      const int group_end = group + layout.group_columns;
      for (span.begin = group; span.begin < group_end; span.begin = span.end, ++span.sum_at) {
        span.end = std::min(span.begin + kMaxSpan, group_end);
        if constexpr (!Codec::kIsScaled) look_ahead();
        visitor(span, cursor);
        cursor.at += std::ptrdiff_t{span.end - span.begin} * kColumnBytes<typename Codec::Code>;
      }
    }
  }
}

}  // namespace switchglu::cpu
