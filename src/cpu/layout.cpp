#include "cpu/layout.h"

#include "core/arithmetic.h"
#include "cpu/processor.h"

namespace switchglu::cpu {

constexpr std::int64_t kPrefetchBytes = 4096;

Layout::Layout(const MatrixSpec& spec)
    : rows(static_cast<int>(spec.rows)),
      columns(static_cast<int>(spec.columns)),
      tiles(ceil_div(rows, kTileRows)),
      blocks(ceil_div(rows, kBlockRows)),
      group_columns(spec.format.info().is_scaled() ? spec.format.group_size : columns),
      span_columns(std::min(group_columns, kMaxSpan)),
      word_bytes(spec.format.info().code_type ? spec.format.info().bits / 8 : 4),
      offsets_at(kTileRows * static_cast<int>(spec.format.scale_bytes())),
      codes_at(offsets_at + kTileRows * static_cast<int>(spec.format.offset_bytes())),
      group_bytes(codes_at + std::int64_t{kTileRows} * group_columns * spec.format.info().bits / 8),
      tile_bytes(group_bytes * (columns / group_columns)),
      bias_at(round_up(tiles * tile_bytes, kCacheLine)),
      global_scale_at(bias_at + (spec.has_bias ? std::int64_t{4} * blocks * kBlockRows : 0)),
      expert_bytes(global_scale_at + kCacheLine),
      prefetch_bytes(std::min(
          spec.format.info().is_scaled() ? round_up(kPrefetchBytes, group_bytes) : kPrefetchBytes,
          tile_bytes)),
      prefetch_stops_in_l2(is_amd()) {}

}  // namespace switchglu::cpu
