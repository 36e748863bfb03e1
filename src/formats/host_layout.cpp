#include "formats/host_layout.h"

namespace switchglu {

namespace {

int word_bytes_of(const Format& format) {
  const CodecInfo& codec = format.info();
  if (codec.code_type) return codec.bits / 8;
  return format.scale_columns() * codec.bits % kWordBits == 0 ? 4 : 2;
}

}  // namespace

HostLayout::HostLayout(const MatrixSpec& spec)
    : rows(static_cast<int>(spec.rows)),
      columns(static_cast<int>(spec.columns)),
      tiles(ceil_div(rows, kTileRows)),
      group_columns(spec.format.info().is_scaled() ? spec.format.group_size : columns),
      word_bytes(word_bytes_of(spec.format)),
      offsets_at(kTileRows * static_cast<int>(spec.format.scale_bytes())),
      codes_at(offsets_at + kTileRows * spec.format.packed_offset_bits() / 8),
      group_bytes(codes_at + std::int64_t{kTileRows} * group_columns * spec.format.info().bits / 8),
      tile_bytes(group_bytes * (columns / group_columns)),
      bias_at(round_up(tiles * tile_bytes, kCacheLine)),
      global_scale_at(bias_at + (spec.has_bias ? std::int64_t{4} * round_up(rows, kBiasRows) : 0)),
      matrix_bytes(global_scale_at + kCacheLine) {}

}  // namespace switchglu
