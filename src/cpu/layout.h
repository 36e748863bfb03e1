#pragma once

// The one layout of packed weights, for every instruction set.
//
//     matrix  = its tiles | a float32 bias for each row, if it has any | its global scale
//     tile    = 16 rows, a group of columns after another
//     group   = 16 scales | 16 offsets | word 0 of the 16 rows | word 1 of the 16 rows | ...
//
// Zero points take the offsets' place with a nibble each, and a symmetric format has none. A
// super-block's header takes the scale's place, word by word like the codes.
//
// A word is 32 bits of a row's bit stream, or 16 where a span needs that, or one code where that is
// a floating-point type. A lane of a vector therefore follows one row, and a GEMM needs neither
// shuffles nor sums across lanes. A matrix without scales has one group. Rows of zeros fill the
// last tile.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/common.h"
#include "formats/matrix.h"

namespace switchglu::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kTileRows = 16;

/// Kernels work on a *block* of tiles at once, which makes as many streams from memory.
inline constexpr int kBlockTiles = 4;
inline constexpr int kBlockRows = kBlockTiles * kTileRows;

/// A *span* is the columns that are summed before their scale is applied: a group, or part of one.
inline constexpr int kMaxSpan = 64;

static_assert(kBlockRows % kMaxSpan == 0, "a block of one GEMM is whole spans of the next");

/// Where the parts of a matrix lie. Sizes and places are in bytes.
struct Layout {
  explicit Layout(const MatrixSpec& spec);

  int rows;
  int columns;
  int tiles;
  int blocks;
  int group_columns;
  int span_columns;
  int word_bytes;

  int offsets_at;  ///< in a group
  int codes_at;    ///< in a group
  std::int64_t group_bytes;
  std::int64_t tile_bytes;
  std::int64_t bias_at;          ///< in a matrix
  std::int64_t global_scale_at;  ///< in a matrix
  std::int64_t matrix_bytes;
  /// How far a tile is prefetched ahead of its reads: whole groups, so that none is left out where
  /// one block leads to the next.
  std::int64_t prefetch_bytes;
  /// Stopping short of the first-level cache is a sixth quicker on AMD's cores, and a little slower
  /// on Intel's.
  bool prefetch_stops_in_l2;

  /// Returns whether the groups hold zero points, which those of a symmetric format do not.
  [[nodiscard]] SWITCHGLU_INLINE bool has_zero_points() const {
    return codes_at - offsets_at == kTileRows / 2;
  }
  [[nodiscard]] int rows_in(int block) const {
    return std::min(kBlockRows, rows - block * kBlockRows);
  }
};

}  // namespace switchglu::cpu
