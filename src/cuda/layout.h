#pragma once

// The one layout that every GPU kernel reads.
//
//   projection  [expert][strip], then each row's range, and any global scales and learned biases
//   strip       16 rows: its slabs, left to right, so a warp reads one run of memory
//   slab        16 x 128: [scales: group, row][offsets: group, row][tile][tile]
//   tile        16 x 64 codes, already dealt to the 32 lanes of an MMA's weight operand
//
// A strip's last slab drops its second tile if that is empty. Codes wider than 8 bits have one tile
// to a slab. Rows and columns are padded with zero bits.
//
// Lane 4g + t holds 16 *couples* of neighbouring weights. Couple c lies in row 2g + c % 2, at
// columns 8 * (c / 2) + 2t and the next, so couples 4i to 4i + 3 are the operand of the i-th MMA.
// The lane's `bits` words are two bit streams side by side:
//
//            bit 31                16 15                 0
//   word 0   | ... c2 c1 c0  (right) | ... c2 c1 c0 (left) |      one shift and one mask
//   word 1   | ...                   | ...                 |      bring out a whole couple
//
// The words lie in vectors of 1, 2 or 4, lane by lane, so that loads have no bank conflicts.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "backend/backend.h"
#include "core/arithmetic.h"

namespace switchglu::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kStripRows = 16;
inline constexpr int kTileColumns = 64;

constexpr int tiles_per_slab(int bits) { return bits <= 8 ? 2 : 1; }
constexpr int slab_columns(int bits) { return tiles_per_slab(bits) * kTileColumns; }
constexpr int tile_bytes(int bits) { return kStripRows * kTileColumns * bits / 8; }
constexpr int words_per_vector(int bits) { return bits % 4 == 0 ? 4 : 2 - bits % 2; }

/// The four couples in a word of 4-bit floats have their bits scattered, so that one rotation and
/// one mask turn three of them into bfloat16, and two turn the last.
template <class Code>
inline constexpr bool kIsScattered = std::is_same_v<Code, E2M1Code>;

bool is_scattered(const Format& format);

/// Where a left code has that bit. The right code has it 16 places further round the word.
constexpr int scattered_place(int couple, int bit) {
  constexpr int kPlaces[4][4] = {{6, 7, 8, 15}, {2, 3, 4, 11}, {12, 13, 14, 21}, {0, 1, 10, 9}};
  return kPlaces[couple][bit];
}

/// Where things lie in a slab.
struct Slab {
  Slab() = default;
  /// A codec without scales has a group size of 0, and one without offsets no offset type.
  constexpr Slab(int code_bits, int group_size, DType scales, std::optional<DType> offsets)
      : bits(code_bits),
        group_shift(std::countr_zero(static_cast<unsigned>(group_size))),
        scale_type(scales),
        offset_type(offsets.value_or(scales)) {
    const int groups = group_size == 0 ? 0 : kStripRows * slab_columns(bits) / group_size;
    offsets_at = groups * static_cast<int>(size_of(scales));
    tiles_at = offsets_at + (offsets ? groups * static_cast<int>(size_of(*offsets)) : 0);
    bytes = tiles_at + tiles_per_slab(bits) * tile_bytes(bits);
  }

  int bits = 0;
  int group_shift = 0;  ///< log2 of the group size
  DType scale_type = DType::kFloat32;
  DType offset_type = DType::kFloat32;
  int offsets_at = 0;
  int tiles_at = 0;
  int bytes = 0;
};

/// The geometry that a projection's shape and format give.
struct Layout {
  Layout() = default;
  explicit Layout(const MatrixSpec& spec);

  Slab slab;
  int rows = 0;
  int columns = 0;
  int strips = 0;  ///< in an expert
  int slabs = 0;   ///< in a strip
  int strip_bytes = 0;

  [[nodiscard]] SWITCHGLU_INLINE int padded_rows() const { return strips * kStripRows; }

  [[nodiscard]] SWITCHGLU_INLINE std::int64_t strip_at(int expert, int strip) const {
    return std::int64_t{expert * strips + strip} * strip_bytes;
  }
};

/// The parts of a packed projection.
struct Matrix {
  std::byte* strips = nullptr;
  /// [experts, padded rows]. 2 to this power exceeds a row's scales and its offsets over 2^bits, or
  /// its weights if it has no scales. It is held between -100 and 120.
  std::int8_t* ranges = nullptr;
  float* global_scales = nullptr;  ///< [experts], or null
  float* biases = nullptr;         ///< [experts, padded rows], or null
  std::size_t bytes = 0;           ///< of all the parts
};

/// Finds the parts in `buffer`; with a null buffer, only their size.
Matrix matrix_in(const std::byte* buffer, const MatrixSpec& spec);

}  // namespace switchglu::cuda
