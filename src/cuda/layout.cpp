#include "cuda/layout.h"

#include <bit>

#include "core/arena.h"

namespace switchglu::cuda {

static_assert(kMaxExperts * (kMaxWidth / kStripRows) <= INT32_MAX, "strips are counted in an int");

Layout::Layout(const MatrixSpec& spec)
    : rows(static_cast<int>(spec.rows)),
      columns(static_cast<int>(spec.columns)),
      bits(spec.format.info().bits),
      group_shift(std::countr_zero(static_cast<unsigned>(spec.format.group_size))),
      scale_type(spec.format.scale_type),
      offset_type(spec.format.offset_type),
      strips(ceil_div(rows, kStripRows)),
      slabs(ceil_div(columns, slab_columns(bits))) {
  const int group_size = spec.format.group_size;
  const int scales = group_size == 0 ? 0 : kStripRows * slab_columns(bits) / group_size;
  offsets_at = scales * static_cast<int>(spec.format.scale_bytes());
  tiles_at = offsets_at + scales * static_cast<int>(spec.format.offset_bytes());
  slab_bytes = tiles_at + tiles_per_slab(bits) * tile_bytes(bits);
  strip_bytes = slabs * tiles_at + ceil_div(columns, kTileColumns) * tile_bytes(bits);
}

Matrix matrix_in(const std::byte* buffer, const MatrixSpec& spec) {
  const Layout layout(spec);
  Arena arena(const_cast<std::byte*>(buffer));  // only packing writes through the result
  Matrix matrix;
  matrix.strips = arena.take<std::byte>(layout.strip_at(static_cast<int>(spec.experts), 0));
  if (spec.format.info().has_global_scale) matrix.global_scales = arena.take<float>(spec.experts);
  if (spec.has_bias) matrix.biases = arena.take<float>(spec.experts * layout.padded_rows());
  matrix.bytes = arena.used();
  return matrix;
}

}  // namespace switchglu::cuda
