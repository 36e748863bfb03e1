#pragma once

// The producer warp of the grouped GEMMs, which serves one warpgroup of consumers. It loads weights
// by TMA, and gathers the tokens' rows by `cp.async`. A lone warp issues an instruction only every
// few cycles, so whatever can be is computed once for the work tile.
//
//   a stage:  | tokens | consumer warp 0: N-tile, N-tile | consumer warp 1 | ...

#include "cuda/pipeline/scheduler.cuh"

namespace switchglu::cuda {

/// A token's row is loaded in *segments* of 128 bytes, each by eight lanes.
inline constexpr int kSegmentBytes = 128;
inline constexpr int kSegmentLanes = kSegmentBytes / 16;

/// `StageLayout` has these members:
///   kConsumerWarps                      the block's number of them
///   kBatch                              how many tokens' addresses are loaded together
///   kSegmentStride                      the bytes from one segment of a token to its next
///   k_tiles(tiling)                     how many K-tiles of each N-tile a stage holds
///   chunk_offset(tiling, token, chunk)  where a 16-byte chunk of a token's first segment goes
template <class Config, class StageLayout>
class Producer {
  using X = typename Config::Input;
  static constexpr int kNTiles = kWarpgroupWarps * kWarpNTiles;
  static constexpr int kTokensAtOnce =
      StageLayout::kConsumerWarps / kWarpgroupWarps * kWarpSize / kSegmentLanes;
  static constexpr int kSegmentColumns = kSegmentBytes / sizeof(X);
  static constexpr int kSegments = Config::kTileK / kSegmentColumns;

 public:
  /// `warp` counts among the producers.
  __device__ Producer(const GroupedParams& params, const WorkTile& tile, int warp)
      : tiling_(params.gemms[0].tiling),
        k_tile_bytes_(Config::k_tile(params.gemms[0].layout).bytes),
        gemm_(params.gemms[tile.gemm]),
        tile_(tile),
        warp_(warp) {
    const int warp_tile = tile.n_block * StageLayout::kConsumerWarps + warp * kWarpgroupWarps;
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) {
      const WeightParts& weights = gemm_.weights[i % kWarpNTiles];
      n_tiles_[i] = uniform(weights.of_expert(weights.tiles, tile.expert) +
                            gemm_.layout.n_tile_start(clamped_n_tile(gemm_, warp_tile, i)));
    }
  }

  /// Returns how many K-tiles the tile has to load.
  __device__ int k_tiles() const { return tile_.expert == kNoId ? 0 : gemm_.layout.k_tiles; }

  /// Fills a stage from K-tile `first` on.
  __device__ __forceinline__ void fill(const Stage& stage, int first) const {
    const int from = first * k_tile_bytes_;
    load_weights(stage, tiling_.weights_start + warp_ * kNTiles * tiling_.n_tile_stride,
                 tiling_.n_tile_stride, n_tiles_, from,
                 min(StageLayout::k_tiles(tiling_) * k_tile_bytes_, n_tile_bytes_ - from),
                 is_reused_);
    if (Config::kIsFp8 || uses_cp_async_) {
      for_each_chunk<StageLayout::kBatch>(
          stage, first,
          [&](std::uint32_t to, int /*token*/, const X* row, unsigned column, int segment) {
            const X* chunk = row + column;
            ptx::cp_async_16(to, chunk + segment * kSegmentColumns,
                             column + segment * kSegmentColumns < x_stride_);
          });
      // As in CUTLASS's `cp.async` main loops for Hopper, the barrier that tracks these copies is
      // all that stands between them and the WGMMAs.
      return ptx::cp_async_mbarrier_arrive(stage.barrier);
    }
    for_each_chunk<kTokensAtOnce>(
        stage, first, [&](std::uint32_t to, int token, const X* row, int column, int segment) {
          if constexpr (!Config::kIsFp8)
            load_chunk_slowly(to, gemm_.x, row, column + segment * kSegmentColumns,
                              kHasExponents<X> ? tile_.exponents[token] : 0);
        });
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(stage.barrier);
  }

 private:
  /// Calls `copy(to, token, its row, column in the first segment, segment)` for each of this lane's
  /// chunks.
  template <int kBatch, class Copy>
  __device__ __forceinline__ void for_each_chunk(const Stage& stage, int first,
                                                 const Copy& copy) const {
    constexpr int kRounds = kBatch / kTokensAtOnce;
    const unsigned thread = warp_ * kWarpSize + lane_index();
    const int chunk = thread % kSegmentLanes;
    const int first_token = thread / kSegmentLanes;
    const int round_bytes = StageLayout::chunk_offset(tiling_, kTokensAtOnce, 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < StageLayout::k_tiles(tiling_); ++k_tile) {
      const int column =
          (first + k_tile) * Config::kTileK + chunk * kSegmentColumns / kSegmentLanes;
      std::uint32_t to = stage.data + StageLayout::chunk_offset(tiling_, first_token, chunk) +
                         k_tile * kSegments * StageLayout::kSegmentStride;
#pragma unroll 1
      for (int token = first_token; token < tile_.count; token += kBatch) {
        const X* rows[kRounds];
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          rows[round] = static_cast<const X*>(tile_.tokens[token + round * kTokensAtOnce].input);
        }
#pragma unroll
        for (int round = 0; round < kRounds; ++round, to += round_bytes) {
          if (token + round * kTokensAtOnce >= tile_.count) continue;
#pragma unroll(kRounds > 1 ? kSegments : 1)
          for (int segment = 0; segment < kSegments; ++segment) {
            copy(to + segment * StageLayout::kSegmentStride, token + round * kTokensAtOnce,
                 rows[round], column, segment);
          }
        }
      }
    }
  }

  // The two GEMMs' stages are alike, and the first's geometry needs no look-up.
  const Tiling& tiling_;
  const int k_tile_bytes_;
  const GemmParams& gemm_;
  const WorkTile& tile_;
  const int warp_;
  const int n_tile_bytes_ = uniform(gemm_.layout.n_tile_bytes);
  const unsigned x_stride_ = uniform(gemm_.x.stride);
  const bool uses_cp_async_ = uniform(gemm_.x.vectorized && !tile_.has_exponents);
  const bool is_reused_ = uniform(tile_.is_reused);
  const std::byte* n_tiles_[kNTiles];
};

}  // namespace switchglu::cuda
