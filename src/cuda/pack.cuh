#pragma once

// Packing tiles from the unpacked layout to that of layout.h.

#include "cuda/layout.h"
#include "cuda/ptx/warp.cuh"
#include "formats/codec_list.h"

namespace switchglu::cuda {

inline constexpr int kPackThreads = 128;

/// How a subtile holds a codec's codes.
struct CodeOrder {
  CodeFamily family;
  bool is_scattered;

  static CodeOrder of(const Format& format) {
    return visit_codec(format, []<class Codec>(Codec) {
      return CodeOrder{Codec::Code::kFamily, kIsScattered<typename Codec::Code>};
    });
  }

  __device__ bool is_looked_up() const {
    return family == CodeFamily::kTable || family == CodeFamily::kGrid;
  }
};

/// Some whole N-tiles of one expert, still unpacked, in this device's memory.
struct Staged {
  Layout layout;
  StoredMatrix from;
  int rows;
  CodeOrder order;
  int scale_bytes;
  DType magnitude_type;  ///< of the scales, or of unscaled weights
  SuperBlock super_block;
  std::byte* out;
  std::int8_t* row_exponents;
  float* float_biases;  ///< or null
  float* global_scale;  ///< or null

  /// Returns what follows from a matrix's shape and format.
  static Staged of(const MatrixSpec& spec) {
    const CodecInfo& codec = spec.format.info();
    Staged staged{};
    staged.layout = Layout(spec);
    staged.order = CodeOrder::of(spec.format);
    staged.scale_bytes = static_cast<int>(spec.format.scale_bytes());
    staged.magnitude_type = codec.is_scaled() ? spec.format.scale_type : codec.code_type.value();
    staged.super_block = codec.super_block;
    return staged;
  }
};

/// The K-tile that `kPackThreads` neighbouring threads pack.
struct TilePlace {
  int n_tile, k_tile;
};

__device__ inline int pack_thread() { return threadIdx.x % kPackThreads; }

/// Returns the index of a row's first group.
__device__ inline int first_group(const Staged& staged, int row) {
  return row * (staged.layout.k >> staged.layout.k_tile.group_shift);
}

/// Returns one of the two 16-bit halves of a lane's word.
__device__ inline std::uint32_t gather_half(const Staged& staged, int n_tile, int subtile, int lane,
                                            int word, int side) {
  const Layout& layout = staged.layout;
  const int bits = layout.k_tile.bits;
  std::uint32_t half = 0;
  for (int pair = 16 * word / bits; pair * bits < 16 * (word + 1); ++pair) {
    const int row = n_tile * kTileN + lane / 4 * 2 + pair % 2;
    const int column = subtile * kSubtileK + pair / 2 * 8 + lane % 4 * 2 + side;
    if (row >= staged.rows || column >= layout.k) continue;
    const std::uint32_t code =
        read_code(staged.from.codes, bits, std::int64_t{row} * layout.k + column);
    const int position = pair * bits - 16 * word;
    half |= position < 0 ? code >> -position : code << position;
  }
  return half & 0xFFFF;
}

__device__ inline std::uint32_t scatter(std::uint32_t word) {
  std::uint32_t scattered = 0;
#pragma unroll
  for (int bit = 0; bit < 16; ++bit) {
    const std::uint32_t both = word >> bit & 0x10001;
    scattered |= __funnelshift_l(both, both, scattered_bit(bit / 4, bit % 4));
  }
  return scattered;
}

/// Returns the index of a group of a K-tile in the unpacked arrays, or -1 for padding.
__device__ inline int group_index(const Staged& staged, TilePlace tile, int row_in_tile,
                                  int group_in_tile) {
  const Layout& layout = staged.layout;
  const int row = tile.n_tile * kTileN + row_in_tile;
  const int k_tile_groups = tile_k(layout.k_tile.bits) >> layout.k_tile.group_shift;
  const int group = tile.k_tile * k_tile_groups + group_in_tile;
  const bool exists = row < staged.rows && group_in_tile < k_tile_groups &&
                      group < layout.k >> layout.k_tile.group_shift;
  return exists ? first_group(staged, row) + group : -1;
}

__device__ inline void copy_groups(const Staged& staged, TilePlace tile, const std::byte* from,
                                   std::byte* to, int bytes, int element_bytes) {
  for (int at = pack_thread(); at < bytes; at += kPackThreads) {
    const int element = at / element_bytes;
    const int group = group_index(staged, tile, element % kTileN, element / kTileN);
    to[at] = group < 0 ? std::byte{} : from[group * element_bytes + at % element_bytes];
  }
}

__device__ inline void pack_zero_points(const Staged& staged, TilePlace tile, std::byte* to,
                                        int bytes) {
  for (int at = pack_thread(); at < bytes; at += kPackThreads) {
    const auto nibble = [&](int side) {
      const int group = group_index(staged, tile, at % kTileN, at / kTileN * 2 + side);
      return group < 0 ? std::byte{} : staged.from.offsets[group] << 4 * side;
    };
    to[at] = nibble(0) | nibble(1);
  }
}

/// Packs a K-tile of codes that are looked up.
__device__ inline void pack_bytes(const Staged& staged, TilePlace tile, std::byte* to, int bytes) {
  const int bits = staged.layout.k_tile.bits;
  const int row_bytes = staged.layout.k * bits / 8;
  const int width = subtile_bytes(bits) / kTileN;
  for (int at = pack_thread(); at < bytes; at += kPackThreads) {
    const int subtile = at / subtile_bytes(bits);
    const int row = tile.n_tile * kTileN + at / width % kTileN;
    const int byte = (tile.k_tile * subtiles_per_k_tile(bits) + subtile) * width + at % width;
    const int place = looked_up_byte(staged.order.family, bits, row % kTileN, at % width);
    to[subtile * subtile_bytes(bits) + place] =
        row < staged.rows && byte < row_bytes
            ? staged.from.codes[std::int64_t{row} * row_bytes + byte]
            : std::byte{};
  }
}

/// A thread packs one word at a time.
__device__ inline void pack_k_tile(const Staged& staged, TilePlace tile) {
  const Layout& layout = staged.layout;
  const auto [n_tile, k_tile] = tile;
  std::byte* out = staged.out + layout.n_tile_start(n_tile) + k_tile * layout.k_tile.bytes;
  copy_groups(staged, tile, staged.from.scales, out, layout.k_tile.offsets_start,
              staged.scale_bytes);
  const int offset_bytes = layout.k_tile.codes_start - layout.k_tile.offsets_start;
  if (layout.k_tile.has_zero_points()) {
    pack_zero_points(staged, tile, out + layout.k_tile.offsets_start, offset_bytes);
  } else {
    copy_groups(staged, tile, staged.from.offsets, out + layout.k_tile.offsets_start, offset_bytes,
                size_of(layout.k_tile.offset_type));
  }

  auto* words = reinterpret_cast<std::uint32_t*>(out + layout.k_tile.codes_start);
  const int subtile_words = subtile_bytes(layout.k_tile.bits) / 4;
  const int bytes = min(layout.k_tile.bytes, layout.n_tile_bytes - k_tile * layout.k_tile.bytes);
  if (staged.order.is_looked_up()) {
    return pack_bytes(staged, tile, out + layout.k_tile.codes_start,
                      bytes - layout.k_tile.codes_start);
  }
  const int vector = words_per_vector(layout.k_tile.bits);
  for (int i = pack_thread(); i < (bytes - layout.k_tile.codes_start) / 4; i += kPackThreads) {
    const int subtile = k_tile * subtiles_per_k_tile(layout.k_tile.bits) + i / subtile_words;
    const int lane = i / vector % kWarpSize;
    const int word = i % subtile_words / (vector * kWarpSize) * vector + i % vector;
    const std::uint32_t both = gather_half(staged, n_tile, subtile, lane, word, 0) |
                               gather_half(staged, n_tile, subtile, lane, word, 1) << 16;
    words[i] = staged.order.is_scattered ? scatter(both) : both;
  }
}

/// Returns the largest of this lane's share of a row's scales, and of its offsets over 2^bits.
__device__ inline float largest_magnitude(const Staged& staged, int row) {
  const Layout& layout = staged.layout;
  const KTileLayout& k_tile = layout.k_tile;
  const StoredMatrix& from = staged.from;
  const int sub_block = staged.super_block.sub_block;
  const bool is_scaled = k_tile.codes_start > 0;
  const bool has_offsets = k_tile.codes_start > k_tile.offsets_start && !k_tile.has_zero_points();
  const int count = sub_block != 0 ? layout.k / sub_block
                    : is_scaled    ? layout.k >> k_tile.group_shift
                                   : layout.k;
  float largest = 0;
  for (int i = lane_index(); i < count && row < staged.rows; i += kWarpSize) {
    const std::int64_t at = std::int64_t{row} * count + i;
    const auto [scale, offset] =
        sub_block != 0
            ? staged.super_block.load(from.scales, at)
            : ScaleAndOffset{
                  read_float(is_scaled ? from.scales : from.codes, staged.magnitude_type, at),
                  has_offsets ? read_float(from.offsets, k_tile.offset_type, at) : 0};
    largest = fmaxf(largest, fmaxf(fabsf(scale), ldexpf(fabsf(offset), -k_tile.bits)));
  }
  return largest;
}

/// A warp finds a row's exponent from each lane's `largest_magnitude`.
__device__ inline int row_exponent(float largest) {
  constexpr int kMin = -100;  // so that a row scale, and its inverse, are normal in float32
  constexpr int kMax = 120;
  const int exponent =
      static_cast<int>(__reduce_max_sync(ptx::kFullMask, bits_of(largest)) >> 23) - 126;
  return min(max(exponent, kMin), kMax);
}

}  // namespace switchglu::cuda
