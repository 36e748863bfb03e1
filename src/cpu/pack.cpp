// Packing to the host's layout, and unpacking.

#include <array>
#include <cstring>
#include <utility>

#include "core/floats.h"
#include "cpu/operators.h"
#include "cpu/processor.h"
#include "cpu/threads.h"

namespace switchglu::cpu {
namespace {

constexpr std::int64_t kPrefetchBytes = 4096;

/// Copies `count` elements of 1, 2 or 4 bytes, or of none. Strides are in bytes.
void copy_strided(const std::byte* from, std::int64_t from_stride, std::byte* to,
                  std::int64_t to_stride, std::int64_t element_bytes, std::int64_t count) {
  const auto copy = [&]<class T>(T) {
    if (element_bytes != sizeof(T)) return;
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(T));
    }
  };
  copy(std::uint8_t{});
  copy(std::uint16_t{});
  copy(std::uint32_t{});
}

/// Copies four words of each of four rows to four lanes of the vectors `to`.
void transpose(const std::byte* from, std::int64_t row_bytes, int lane,
               const std::array<std::byte*, 4>& to) {
  using Four [[gnu::vector_size(16)]] = std::uint32_t;
  const auto low = [](Four a, Four b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
  const auto high = [](Four a, Four b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
  const auto row = [&](int i) { return load_unaligned<Four>(from + (lane + i) * row_bytes); };
  const auto store = [&](int i, Four lanes) { std::memcpy(to[i] + lane * 4L, &lanes, 16); };
  const Four a = low(row(0), row(2));
  const Four b = low(row(1), row(3));
  const Four c = high(row(0), row(2));
  const Four d = high(row(1), row(3));
  store(0, low(a, b));
  store(1, high(a, b));
  store(2, low(c, d));
  store(3, high(c, d));
}

void pack_codes(const std::byte* codes, int rows, const Layout& layout, std::byte* tile) {
  const std::int64_t word_bytes = layout.word_bytes;
  const std::int64_t vector_bytes = kTileRows * word_bytes;
  const std::int64_t words = (layout.group_bytes - layout.codes_at) / vector_bytes;  // in a group
  const std::int64_t row_words = words * (layout.columns / layout.group_columns);
  const std::int64_t row_bytes = row_words * word_bytes;

  std::byte* vector = tile + layout.codes_at;
  std::int64_t in_group = 0;
  const auto next_vector = [&] {
    const bool ends_group = ++in_group == words;
    if (ends_group) in_group = 0;
    return std::exchange(vector, vector + vector_bytes + (ends_group ? layout.codes_at : 0));
  };
  std::int64_t word = 0;
  for (; word_bytes == 4 && rows == kTileRows && word + 4 <= row_words; word += 4) {
    const std::array to{next_vector(), next_vector(), next_vector(), next_vector()};
    // The next tile's rows follow these, and are fetched in their own order meanwhile.
    for (int line = 0; line < 4; ++line) {
      __builtin_prefetch(codes + kTileRows * row_bytes + (word + line) * kCacheLine);
    }
    for (int lane = 0; lane < kTileRows; lane += 4)
      transpose(codes + 4 * word, row_bytes, lane, to);
  }
  for (; word < row_words; ++word) {
    copy_strided(codes + word * word_bytes, row_bytes, next_vector(), word_bytes, word_bytes, rows);
  }
}

/// Packs the tile from `first_row` on of a matrix that has so many `rows`.
void pack_tile(const StoredMatrix& matrix, const Layout& layout, int first_row, int rows,
               std::byte* tile) {
  const std::int64_t groups = layout.columns / layout.group_columns;
  const std::int64_t scale_bytes = layout.offsets_at / kTileRows;
  const std::int64_t offset_bytes = (layout.codes_at - layout.offsets_at) / kTileRows;
  const std::int64_t row_bytes = groups * (layout.group_bytes - layout.codes_at) / kTileRows;

  const int lanes = std::min(kTileRows, rows - first_row);
  if (lanes < kTileRows) std::memset(tile, 0, layout.tile_bytes);
  if (lanes <= 0) return;
  for (int lane = 0; lane < lanes; ++lane) {
    const std::int64_t first_group = (first_row + lane) * groups;
    const std::int64_t word_bytes = std::min<std::int64_t>(scale_bytes, 4);
    for (std::int64_t at = 0; at < scale_bytes; at += word_bytes) {
      copy_strided(matrix.scales + first_group * scale_bytes + at, scale_bytes,
                   tile + at * kTileRows + lane * word_bytes, layout.group_bytes, word_bytes,
                   groups);
    }
    copy_strided(matrix.offsets + first_group * offset_bytes, offset_bytes,
                 tile + layout.offsets_at + lane * offset_bytes, layout.group_bytes, offset_bytes,
                 groups);
    for (std::int64_t group = 0; layout.has_zero_points() && group < groups; ++group) {
      std::byte& both = tile[group * layout.group_bytes + layout.offsets_at + lane / 2];
      const std::byte point = matrix.offsets[first_group + group];
      both = lane % 2 == 0 ? point : both | point << 4;
    }
  }
  pack_codes(matrix.codes + first_row * row_bytes, lanes, layout, tile);
}

/// Writes what follows a matrix's tiles.
void pack_trailer(const StoredMatrix& matrix, const Layout& layout, std::byte* expert) {
  std::fill(expert + layout.tiles * layout.tile_bytes, expert + layout.matrix_bytes, std::byte{});
  for (int row = 0; matrix.bias != nullptr && row < layout.rows; ++row) {
    write_float(expert + layout.bias_at, DType::kFloat32, row,
                read_float(matrix.bias, matrix.bias_type, row));
  }
  write_float(expert + layout.global_scale_at, DType::kFloat32, 0, matrix.global_scale);
}

}  // namespace

Layout::Layout(const MatrixSpec& spec)
    : HostLayout(spec),
      blocks(ceil_div(rows, kBlockRows)),
      span_columns(std::min(spec.format.info().is_scaled() ? spec.format.scale_columns() : columns,
                            kMaxSpan)),
      prefetch_bytes(std::min(
          spec.format.info().is_scaled() ? round_up(kPrefetchBytes, group_bytes) : kPrefetchBytes,
          tile_bytes)),
      prefetch_stops_in_l2(is_amd()) {}

void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
          std::int64_t slot_bytes) {
  const Layout layout(spec);
  parallel_for(true, std::ssize(experts) * layout.tiles, [&](std::int64_t task) {
    const StoredMatrix& matrix = experts[task / layout.tiles];
    const auto tile = static_cast<int>(task % layout.tiles);
    std::byte* packed = out + task / layout.tiles * slot_bytes;
    pack_tile(matrix, layout, tile * kTileRows, layout.rows, packed + tile * layout.tile_bytes);
    if (tile == layout.tiles - 1) pack_trailer(matrix, layout, packed);
  });
}

void pack_rows(const StoredMatrix& matrix, int rows, const Layout& layout, std::byte* out) {
  for (int tile = 0; tile < layout.tiles; ++tile) {
    pack_tile(matrix, layout, tile * kTileRows, rows, out + tile * layout.tile_bytes);
  }
  pack_trailer(matrix, layout, out);
}

OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* packed) {
  const Layout layout(spec);
  const int groups = layout.columns / layout.group_columns;
  const std::array packed_parts{layout.codes(), layout.scales(), layout.offsets()};
  OwnedMatrix matrix{{.global_scale = load_unaligned<float>(packed + layout.global_scale_at)}};
  for (std::size_t i = 0; const auto& [member, row_bytes] : parts_of(spec)) {
    const HostLayout::Part& part = packed_parts[i++];
    const std::int64_t size = part.element_bytes;
    std::byte* to = matrix.allocate(member, spec.rows * row_bytes);
    for (int row = 0; row < layout.rows && row_bytes > 0; ++row) {
      const std::byte* tile = packed + row / kTileRows * layout.tile_bytes;
      for (int group = 0; group < groups; ++group, to += row_bytes / groups) {
        if (size == 0) *to = layout.zero_point(tile, row % kTileRows, group);
        copy_strided(tile + layout.place_of(part, row % kTileRows, group * part.row_elements),
                     kTileRows * size, to, size, size, part.row_elements);
      }
    }
  }
  if (spec.has_bias) {
    std::memcpy(matrix.allocate(&StoredMatrix::bias, spec.rows * 4), packed + layout.bias_at,
                spec.rows * 4);
  }
  return matrix;
}

}  // namespace switchglu::cpu
