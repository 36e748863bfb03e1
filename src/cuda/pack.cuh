#pragma once

// Packing tiles from the unpacked layout to that of layout.h.

#include <algorithm>
#include <bit>
#include <type_traits>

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

template <class... Codec>
consteval bool narrow_codes_come_in_pairs(TypeList<Codec...>) {
  const auto are_even = [](const auto& sizes) {
    return !sizes.empty() && std::ranges::all_of(sizes, [](int size) { return size % 2 == 0; });
  };
  return ((Codec::Code::kBits >= 8 || are_even(Codec::kGroupSizes)) && ...);
}
static_assert(narrow_codes_come_in_pairs(Codecs{}));

/// Returns a lane's word, whose halves are 16 bits of its left and of its right stream.
template <int kBits>
__device__ std::uint32_t gather_word(const Staged& staged, int n_tile, unsigned subtile,
                                     unsigned lane, unsigned word) {
  // A code of 3, 5 or 6 bits may begin in the word before, and end in the word after.
  constexpr int kMaxPairs =
      std::has_single_bit(unsigned{kBits}) ? ceil_div(16, kBits) : 16 / kBits + 2;
  const unsigned k = staged.layout.k;
  std::uint32_t both = 0;
#pragma unroll
  for (int i = 0; i < kMaxPairs; ++i) {
    const unsigned pair = 16 * word / kBits + i;
    const int position = pair * kBits - 16 * word;
    const int row = n_tile * kTileN + lane / 4 * 2 + pair % 2;
    const unsigned column = subtile * kSubtileK + pair / 2 * 8 + lane % 4 * 2;
    if (position >= 16 || row >= staged.rows || column >= k) continue;
    const std::byte* codes = staged.from.codes + std::uint64_t{k} * kBits / 8 * row;
    const auto half = [&](unsigned side) {
      const std::uint32_t code = read_code(codes, kBits, column + side);
      return (position < 0 ? code >> -position : code << position) & 0xFFFF;
    };
    // Codes under 8 bits come in groups of an even size, so their rows end with a whole pair.
    both |= half(0) | (kBits < 8 || column + 1 < k ? half(1) << 16 : 0);
  }
  return both;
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
template <int kBits>
__device__ void pack_bytes(const Staged& staged, TilePlace tile, std::byte* to, int bytes) {
  const int row_bytes = staged.layout.k * kBits / 8;
  const int width = subtile_bytes(kBits) / kTileN;
  for (int at = pack_thread(); at < bytes; at += kPackThreads) {
    const int subtile = at / subtile_bytes(kBits);
    const int row = tile.n_tile * kTileN + at / width % kTileN;
    const int byte = (tile.k_tile * subtiles_per_k_tile(kBits) + subtile) * width + at % width;
    const int place = looked_up_byte(staged.order.family, kBits, row % kTileN, at % width);
    to[subtile * subtile_bytes(kBits) + place] =
        row < staged.rows && byte < row_bytes
            ? staged.from.codes[std::int64_t{row} * row_bytes + byte]
            : std::byte{};
  }
}

/// A thread packs one word at a time. The width is a constant so that fetching an expert is
/// bound by the link, and not by this loop's arithmetic.
template <int kBits>
__device__ void pack_codes(const Staged& staged, TilePlace tile, std::byte* to, int bytes) {
  if (staged.order.is_looked_up()) return pack_bytes<kBits>(staged, tile, to, bytes);
  constexpr unsigned kSubtileWords = subtile_bytes(kBits) / 4;
  constexpr unsigned kVector = words_per_vector(kBits);
  for (unsigned i = pack_thread(); i < bytes / 4U; i += kPackThreads) {
    const unsigned subtile = tile.k_tile * subtiles_per_k_tile(kBits) + i / kSubtileWords;
    const unsigned lane = i / kVector % kWarpSize;
    const unsigned word = i % kSubtileWords / (kVector * kWarpSize) * kVector + i % kVector;
    const std::uint32_t both = gather_word<kBits>(staged, tile.n_tile, subtile, lane, word);
    reinterpret_cast<std::uint32_t*>(to)[i] = staged.order.is_scattered ? scatter(both) : both;
  }
}

/// Dispatches a run-time bit width to a compile-time one. It must be that of one of the codecs.
template <class... Codec, class Visitor>
__device__ void visit_bits(TypeList<Codec...>, int bits, const Visitor& visitor) {
  // The fold stops at the first codec of that width.
  const auto visit = [&](auto width) { return bits == width.value && (visitor(width), true); };
  (visit(std::integral_constant<int, Codec::Code::kBits>{}) || ...);
}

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

  std::byte* codes = out + layout.k_tile.codes_start;
  const int bytes = min(layout.k_tile.bytes, layout.n_tile_bytes - k_tile * layout.k_tile.bytes) -
                    layout.k_tile.codes_start;
  visit_bits(Codecs{}, layout.k_tile.bits,
             [&](auto bits) { pack_codes<decltype(bits)::value>(staged, tile, codes, bytes); });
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
