#pragma once

// The one packed layout that every GPU kernel reads. As in any GEMM, N counts a matrix's outputs
// (its rows) and K its inputs (its columns).
//
//   matrix    its N-tiles, then each row's exponent, and any global scale and learned biases
//   N-tile    16 rows: its K-tiles from left to right, so a warp reads one run of memory
//   K-tile    16 x 128: [scales: group, row][offsets: group, row][subtile][subtile]
//   subtile   16 x 64 codes, already in the fragment order of an MMA's A operand
//
// Zero points take the offsets' place. A row's byte holds those of two groups, and a symmetric
// format has none. A super-block is one K-tile, with its header in the scale's place.
//
// An N-tile's last K-tile drops its second subtile if that is empty. Codes wider than 8 bits have
// one subtile to a K-tile. Rows and columns are padded with zero bits.
//
// In a subtile, lane 4g + t holds 16 packed pairs of neighbouring weights. Pair p lies in row
// 2g + p % 2, at column 8 * (p / 2) + 2t and the next, so pairs 4i to 4i + 3 are the fragment of
// the i-th MMA. The lane's `bits` words are two bit streams side by side:
//
//            bit 31                16 15                 0
//   word 0   | ... p2 p1 p0  (right) | ... p2 p1 p0 (left) |      one shift and one mask
//   word 1   | ...                   | ...                 |      bring out a whole pair
//
// The words lie in vectors of 1, 2 or 4, lane by lane, so that loads have no bank conflicts. Codes
// that are looked up have another order: see `looked_up_byte`.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>

#include "core/arena.h"
#include "cuda/gpu.h"
#include "formats/codes.h"
#include "ops/experts.h"

namespace switchglu::cuda {

inline constexpr int kTileN = 16;
inline constexpr int kSubtileK = 64;

constexpr int subtiles_per_k_tile(int bits) { return bits <= 8 ? 2 : 1; }
constexpr int tile_k(int bits) { return subtiles_per_k_tile(bits) * kSubtileK; }
static_assert(tile_k(8) == SuperBlock::kColumns, "a super-block is one K-tile");
constexpr int subtile_bytes(int bits) { return kTileN * kSubtileK * bits / 8; }
/// Returns the columns after which a kernel applies scales. A generic kernel has a `group_size` of
/// 0.
constexpr int scale_step(std::span<const int> group_sizes, int group_size) {
  return group_sizes.empty()
             ? kSubtileK
             : std::min(group_size != 0 ? group_size : group_sizes.front(), kSubtileK);
}
constexpr int words_per_vector(int bits) { return bits % 4 == 0 ? 4 : 2 - bits % 2; }

/// The four packed pairs in a word of E2M1 codes have their bits scattered, so that one rotation
/// and one mask turn three of them into bfloat16, and two turn the last.
template <class Code>
inline constexpr bool kIsScattered = std::is_same_v<Code, E2M1Code>;

/// Returns the position of a left code's bit. The right code has it 16 bits further round the word.
constexpr int scattered_bit(int pair, int bit) {
  constexpr int kBits[4][4] = {{6, 7, 8, 15}, {2, 3, 4, 11}, {12, 13, 14, 21}, {0, 1, 10, 9}};
  return kBits[pair][bit];
}

/// Returns the place in a subtile of a lane's word, counted in words.
constexpr int word_index(int bits, int lane, int word) {
  const int vector = words_per_vector(bits);
  return (word / vector * 32 + lane) * vector + word % vector;
}

/// Codes that are looked up keep their bytes whole. Returns the place in a subtile of a row's byte.
///
/// Lane 4g + t has a grid's run t / 2 of row 2g + t % 2. Each lane expands its own, and the four
/// then transpose their bytes. Table codes are stored as that leaves them: byte 2h + r of the
/// lane's word w is the packed pair of row 2g + r at column 32h + 8w + 2t.
constexpr int looked_up_byte(CodeFamily family, int bits, int row, int byte) {
  const int word = byte / 4 % bits;
  const int owner = byte / 4 / bits * 2 + row % 2;
  return family == CodeFamily::kGrid ? 4 * word_index(bits, row / 2 * 4 + owner, word) + byte % 4
                                     : 4 * word_index(bits, row / 2 * 4 + byte % 4, word) + owner;
}

/// Byte offsets within a K-tile.
struct KTileLayout {
  KTileLayout() = default;
  /// A codec without scales has a group size of 0, and one without packed offsets no offset type.
  constexpr KTileLayout(int code_bits, int group_size, DType scales, std::optional<DType> offsets)
      : bits(code_bits),
        group_shift(std::countr_zero(static_cast<unsigned>(group_size))),
        scale_type(scales),
        offset_type(offsets.value_or(scales)) {
    const int groups = group_size == 0 ? 0 : kTileN * tile_k(bits) / group_size;
    offsets_start = groups * static_cast<int>(size_of(scales));
    const int offset_bytes = offset_type == DType::kUInt8
                                 ? round_up(groups / 2, kTileN)
                                 : groups * static_cast<int>(size_of(offset_type));
    codes_start = offsets_start + (offsets ? offset_bytes : 0);
    bytes = codes_start + subtiles_per_k_tile(bits) * subtile_bytes(bits);
  }

  int bits = 0;
  int group_shift = 0;  ///< log2 of the group size
  DType scale_type = DType::kFloat32;
  DType offset_type = DType::kFloat32;
  int offsets_start = 0;
  int codes_start = 0;
  int bytes = 0;

  static constexpr KTileLayout of_super_blocks(int code_bits, const SuperBlock& block) {
    KTileLayout k_tile(code_bits, SuperBlock::kColumns, DType::kFloat16, std::nullopt);
    k_tile.offsets_start = k_tile.codes_start = kTileN * block.header_bytes();
    k_tile.bytes = k_tile.codes_start + subtiles_per_k_tile(code_bits) * subtile_bytes(code_bits);
    return k_tile;
  }
  static KTileLayout of(const Format& format) {
    const int code_bits = format.info().bits;
    if (format.info().has_super_blocks())
      return of_super_blocks(code_bits, format.info().super_block);
    return {code_bits, format.group_size, format.scale_type,
            format.packed_offset_bits() > 0 ? std::optional(format.offset_type) : std::nullopt};
  }

  [[nodiscard]] constexpr bool has_zero_points() const { return offset_type == DType::kUInt8; }
};

/// The geometry that a matrix's shape and format give.
struct Layout {
  Layout() = default;
  explicit Layout(const MatrixSpec& spec)
      : k_tile(KTileLayout::of(spec.format)),
        n(static_cast<int>(spec.rows)),
        n_tiles(ceil_div(n, kTileN)) {
    set_columns(static_cast<int>(spec.columns));
  }

  KTileLayout k_tile;
  int n = 0;
  int k = 0;
  int n_tiles = 0;
  int k_tiles = 0;  ///< in an N-tile
  int n_tile_bytes = 0;

  SWITCHGLU_INLINE void set_columns(int columns) {
    k = columns;
    k_tiles = ceil_div(k, tile_k(k_tile.bits));
    n_tile_bytes =
        k_tiles * k_tile.codes_start + ceil_div(k, kSubtileK) * subtile_bytes(k_tile.bits);
  }

  [[nodiscard]] SWITCHGLU_INLINE int padded_n() const { return n_tiles * kTileN; }
  [[nodiscard]] SWITCHGLU_INLINE std::int64_t n_tile_start(int n_tile) const {
    return std::int64_t{n_tile} * n_tile_bytes;
  }
};

/// The parts of the first expert's packed matrix.
struct WeightParts {
  WeightParts() = default;
  /// With null data it only finds the size.
  explicit WeightParts(const PackedMatrix& matrix) : slot_bytes(matrix.slot_bytes) {
    const Layout layout(matrix.spec);
    // NOLINTNEXTLINE(*-const-cast): only packing, which owns the memory, writes through the parts
    Arena arena(const_cast<std::byte*>(matrix.data));
    tiles = arena.take<std::byte>(layout.n_tile_start(layout.n_tiles));
    row_exponents = arena.take<std::int8_t>(layout.padded_n());
    if (matrix.spec.format.info().has_global_scale) global_scale = arena.take<float>(1);
    if (matrix.spec.has_bias) biases = arena.take<float>(layout.padded_n());
    bytes = arena.used();
  }

  std::byte* tiles = nullptr;
  /// [padded N]. 2 to this power exceeds a row's scales and its offsets over 2^bits, or its weights
  /// if it has no scales. It is held between -100 and 120.
  std::int8_t* row_exponents = nullptr;
  float* global_scale = nullptr;  ///< or null
  float* biases = nullptr;        ///< [padded N], or null
  std::int64_t slot_bytes = 0;
  std::size_t bytes = 0;  ///< of all the parts

  /// Returns the same part of another expert.
  template <class T>
  [[nodiscard]] SWITCHGLU_INLINE T* of_expert(T* part, int expert) const {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(part) + expert * slot_bytes);
  }
};

}  // namespace switchglu::cuda
