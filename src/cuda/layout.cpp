#include "cuda/layout.h"

#include "core/arena.h"

namespace switchglu::cuda {

static_assert(kMaxExperts * (kMaxWidth / kStripRows) <= INT32_MAX, "strips are counted in an int");

bool is_scattered(const Format& format) {
  return visit_codec(format, []<class Codec>(Codec) { return kIsScattered<typename Codec::Code>; });
}

Layout::Layout(const MatrixSpec& spec)
    : slab(spec.format.info().bits, spec.format.group_size, spec.format.scale_type,
           spec.format.info().has_offsets ? std::optional(spec.format.offset_type) : std::nullopt),
      rows(static_cast<int>(spec.rows)),
      columns(static_cast<int>(spec.columns)),
      strips(ceil_div(rows, kStripRows)),
      slabs(ceil_div(columns, slab_columns(slab.bits))),
      strip_bytes(slabs * slab.tiles_at + ceil_div(columns, kTileColumns) * tile_bytes(slab.bits)) {
}

Matrix matrix_in(const std::byte* buffer, const MatrixSpec& spec) {
  const Layout layout(spec);
  // NOLINTNEXTLINE(*-const-cast): only packing, which owns the buffer, writes through the result
  Arena arena(const_cast<std::byte*>(buffer));
  Matrix matrix;
  matrix.strips = arena.take<std::byte>(layout.strip_at(static_cast<int>(spec.experts), 0));
  matrix.ranges = arena.take<std::int8_t>(spec.experts * layout.padded_rows());
  if (spec.format.info().has_global_scale) matrix.global_scales = arena.take<float>(spec.experts);
  if (spec.has_bias) matrix.biases = arena.take<float>(spec.experts * layout.padded_rows());
  matrix.bytes = arena.used();
  return matrix;
}

}  // namespace switchglu::cuda
