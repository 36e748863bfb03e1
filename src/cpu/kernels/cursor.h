#pragma once

#include <array>
#include <cstddef>

#include "core/portability.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

/// The same place in each of several tiles.
template <int kTiles>
struct Cursor {
  std::array<const std::byte*, kTiles> tiles = {};
  std::ptrdiff_t at = 0;
  std::ptrdiff_t lookahead = 0;  ///< from the bytes being read to those to prefetch
  bool stops_in_l2 = false;      ///< see `Layout`

  /// Where a row's element is, if the cursor is at sixteen of them.
  [[nodiscard]] SWITCHGLU_INLINE const std::byte* row(int row, std::ptrdiff_t element_bytes) const {
    return tiles[row / kTileRows] + at + row % kTileRows * element_bytes;
  }

  template <int kRows>
  [[nodiscard]] SWITCHGLU_INLINE Cursor<kRows / kTileRows> strip(int first_row) const {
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

}  // namespace switchglu::cpu
