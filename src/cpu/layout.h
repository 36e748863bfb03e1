#pragma once

// How the CPU's kernels go through the layout of formats/host_layout.h.

#include <algorithm>
#include <cstdint>

#include "formats/host_layout.h"

namespace switchglu::cpu {

inline constexpr int kCacheLine = HostLayout::kCacheLine;
inline constexpr int kTileRows = HostLayout::kTileRows;

/// Kernels work on a *block* of tiles at once, which makes as many streams from memory.
inline constexpr int kBlockTiles = 4;
inline constexpr int kBlockRows = kBlockTiles * kTileRows;

/// A *span* is the columns that are summed before their scale is applied: a group, or part of one.
inline constexpr int kMaxSpan = 64;

static_assert(kBlockRows % kMaxSpan == 0, "a block of one GEMM is whole spans of the next");
static_assert(HostLayout::kBiasRows % kBlockRows == 0, "a kernel reads a whole block's biases");

struct Layout : HostLayout {
  explicit Layout(const MatrixSpec& spec);

  int blocks;
  int span_columns;
  /// How far a tile is prefetched ahead of its reads: whole groups, so that none is left out where
  /// one block leads to the next.
  std::int64_t prefetch_bytes;
  /// Stopping short of the first-level cache is a sixth quicker on AMD's cores, and a little slower
  /// on Intel's.
  bool prefetch_stops_in_l2;

  [[nodiscard]] int rows_in(int block) const {
    return std::min(kBlockRows, rows - block * kBlockRows);
  }
};

}  // namespace switchglu::cpu
