#include "cpu/pack.h"

#include <cstring>

#include "core/floats.h"
#include "cpu/layout.h"

namespace switchglu::cpu {
namespace {

template <std::int64_t kBytes>
void scatter(const std::byte* from, std::int64_t count, std::byte* to, std::int64_t stride) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * stride, from + i * kBytes, kBytes);
}

/// Copies `count` consecutive elements to the same `lane` of vectors that are `stride` bytes apart.
void fill_lane(const std::byte* from, std::int64_t element_bytes, std::int64_t count, int lane,
               std::byte* vectors, std::int64_t stride) {
  std::byte* to = vectors + lane * element_bytes;
  if (element_bytes == 1) scatter<1>(from, count, to, stride);
  if (element_bytes == 2) scatter<2>(from, count, to, stride);
  if (element_bytes == 4) scatter<4>(from, count, to, stride);
}

void pack_tile(const StoredProjection& projection, const StoredMatrix& matrix, const Layout& layout,
               int first_row, std::byte* tile) {
  const std::int64_t groups = layout.columns / layout.group_columns;
  const std::int64_t scale_bytes = layout.offsets_at / kTileRows;
  const std::int64_t offset_bytes = (layout.codes_at - layout.offsets_at) / kTileRows;
  const std::int64_t code_bytes = (layout.group_bytes - layout.codes_at) / kTileRows;
  const std::int64_t word_bytes = layout.word_bytes;
  const std::int64_t words = code_bytes / word_bytes;

  const int rows = std::min(kTileRows, layout.rows - first_row);
  if (rows < kTileRows) std::memset(tile, 0, layout.tile_bytes);
  for (int lane = 0; lane < rows; ++lane) {
    const std::int64_t row = first_row + lane;
    const std::int64_t first_group = projection.first_group(row);
    fill_lane(matrix.scales + first_group * scale_bytes, scale_bytes, groups, lane, tile,
              layout.group_bytes);
    fill_lane(matrix.offsets + first_group * offset_bytes, offset_bytes, groups, lane,
              tile + layout.offsets_at, layout.group_bytes);
    for (std::int64_t group = 0; group < groups; ++group) {
      fill_lane(matrix.codes + (row * groups + group) * code_bytes, word_bytes, words, lane,
                tile + group * layout.group_bytes + layout.codes_at, kTileRows * word_bytes);
    }
  }
}

/// What follows an expert's tiles.
void pack_trailer(const StoredProjection& projection, const StoredMatrix& matrix,
                  const Layout& layout, std::byte* expert) {
  std::fill(expert + layout.tiles * layout.tile_bytes, expert + layout.expert_bytes, std::byte{});
  if (projection.spec.has_bias) {
    for (int row = 0; row < layout.rows; ++row) {
      write_float(expert + layout.bias_at, DType::kFloat32, row,
                  read_float(matrix.bias, projection.bias_type, row));
    }
  }
  write_float(expert + layout.global_scale_at, DType::kFloat32, 0, matrix.global_scale);
}

}  // namespace

void pack(const StoredProjection& projection, std::byte* out) {
  const Layout layout(projection.spec);
#pragma omp parallel for collapse(2) schedule(static)
  for (std::int64_t expert = 0; expert < projection.spec.experts; ++expert) {
    for (int tile = 0; tile < layout.tiles; ++tile) {
      const StoredMatrix& matrix = projection.experts[expert];
      std::byte* packed = out + expert * layout.expert_bytes;
      pack_tile(projection, matrix, layout, tile * kTileRows, packed + tile * layout.tile_bytes);
      if (tile == layout.tiles - 1) pack_trailer(projection, matrix, layout, packed);
    }
  }
}

}  // namespace switchglu::cpu
