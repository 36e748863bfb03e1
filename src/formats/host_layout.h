#pragma once

// The one layout of packed weights in host memory. The CPU's kernels read it on every instruction
// set, and a GPU repacks from it when it fetches an expert.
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

namespace switchglu {

/// Where the parts of a matrix lie. Sizes and places are in bytes.
struct HostLayout {
  static constexpr int kTileRows = 16;
  static constexpr int kBiasRows = 64;  ///< to a multiple of which the biases are padded
  static constexpr int kCacheLine = 64;

  /// The codes, the scales or the offsets of a group. They are *elements* of 1, 2 or 4 bytes, and
  /// each of a row's is followed by those of the tile's other rows.
  struct Part {
    int start;
    int element_bytes;
    int row_elements;
  };

  HostLayout() = default;
  explicit HostLayout(const MatrixSpec& spec);

  int rows = 0;
  int columns = 0;
  int tiles = 0;
  int group_columns = 0;
  int word_bytes = 0;

  int offsets_at = 0;  ///< in a group
  int codes_at = 0;    ///< in a group
  std::int64_t group_bytes = 0;
  std::int64_t tile_bytes = 0;
  std::int64_t bias_at = 0;          ///< in a matrix
  std::int64_t global_scale_at = 0;  ///< in a matrix
  std::int64_t matrix_bytes = 0;

  /// Returns whether the groups hold zero points, which those of a symmetric format do not.
  [[nodiscard]] SWITCHGLU_INLINE bool has_zero_points() const {
    return codes_at - offsets_at == kTileRows / 2;
  }

  [[nodiscard]] SWITCHGLU_INLINE Part codes() const {
    return {codes_at, word_bytes,
            static_cast<int>(group_bytes - codes_at) / kTileRows / word_bytes};
  }
  [[nodiscard]] SWITCHGLU_INLINE Part scales() const {
    const int bytes = offsets_at / kTileRows;
    return bytes > 4 ? Part{0, 4, bytes / 4} : Part{0, bytes, 1};
  }
  /// Its elements have no bytes where there are zero points.
  [[nodiscard]] SWITCHGLU_INLINE Part offsets() const {
    return {offsets_at, (codes_at - offsets_at) / kTileRows, 1};
  }

  /// Returns where a tile has element number `index` of one of its rows.
  [[nodiscard]] SWITCHGLU_INLINE std::int64_t place_of(const Part& part, int row, int index) const {
    return index / part.row_elements * group_bytes + part.start +
           std::int64_t{index % part.row_elements * kTileRows + row} * part.element_bytes;
  }
  [[nodiscard]] SWITCHGLU_INLINE std::byte zero_point(const std::byte* tile, int row,
                                                      int group) const {
    if (!has_zero_points()) return std::byte{kSymmetricZeroPoint};
    return tile[group * group_bytes + offsets_at + row / 2] >> row % 2 * 4 & std::byte{15};
  }
};

}  // namespace switchglu
