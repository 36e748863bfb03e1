#pragma once

// The persistent tile scheduler of the grouped GEMMs. Resident blocks take *work tiles* from one
// atomic counter. A work tile is one M-tile by one N-block, which is the N-tiles of all a block's
// consumer warps. Tiles come swizzle group by swizzle group, and within a group N-block by N-block.
//
// A launch may hold two back-to-back GEMMs: all of gate and up's tiles, and then down's. A down
// tile waits only for tiles ahead of it, which running blocks have taken, so a kernel cannot
// deadlock however few of its blocks fit on the GPU.
//
// One warp of a block resolves each tile into a `TileDescriptor`. It passes that through a small
// pipeline of its own, so the other warps never wait for global memory between tiles.

#include <algorithm>
#include <cstdint>

#include "cuda/dequant/float16_range.cuh"
#include "cuda/pipeline/pipeline.cuh"

namespace switchglu::cuda {

struct TileInfo {
  int gemm;  ///< in `GroupedParams::gemms`
  int m_tile;
  int n_block;
  int expert;
  int count;           ///< of tokens; 0 says that there are no more tiles
  bool is_reused;      ///< whether other M-tiles read the same weights
  bool has_exponents;  ///< whether any token's float16 input has been scaled down
};

struct alignas(16) TileToken {
  static constexpr int kAbsent = -1;

  const void* input;
  float score;
  int output;  ///< its row, or `kAbsent` past the M-tile's end
};

/// One N-tile's `WeightParts::row_exponents`.
using RowExponents = uint4;

/// A work tile in shared memory. Only the prefill kernels need the row exponents of its N-tiles.
template <int TileM, int NTiles = 0>
struct TileDescriptor {
  static constexpr int kTileM = TileM;
  static constexpr int kNTiles = NTiles;

  TileInfo info;
  TileToken tokens[kTileM];
  std::int8_t exponents[kTileM];  ///< each input's entry of `GemmInput::largest`
  RowExponents row_exponents[std::max(kNTiles, 1)];
};

/// A descriptor as one warp holds it.
struct WorkTile : TileInfo {
  int stage;  ///< in the pipeline of descriptors
  const TileToken* tokens;
  const std::int8_t* exponents;
  const RowExponents* row_exponents;
  const TileInfo* shared_info;

  /// Reads the tile again, for a main loop that lacks the registers to hold it.
  __device__ WorkTile reload() const {
    return {*shared_info, stage, tokens, exponents, row_exponents, shared_info};
  }
};

/// Returns N-tile `which` of the two in warp tile number `warp_tile` of an M-tile. They are the
/// same N-tile of gate and of up, or neighbours in one matrix.
__device__ inline int n_tile_of(const GemmParams& gemm, int warp_tile, int which) {
  return gemm.epilogue == Epilogue::kActivate ? warp_tile : kWarpNTiles * warp_tile + which;
}

/// Returns N-tile `i` of those from `warp_tile` on. The matrix's last stands in for any past it.
__device__ inline int clamped_n_tile(const GemmParams& gemm, int warp_tile, int i) {
  return min(n_tile_of(gemm, warp_tile + i / kWarpNTiles, i % kWarpNTiles),
             gemm.layout.n_tiles - 1);
}

/// Returns whether down's tiles wait for this one.
__device__ inline bool has_dependents(const GroupedParams& params, const TileInfo& tile) {
  return tile.gemm + 1 < params.gemm_count;
}

/// Tells down's tiles that so many `warps`, with which this warp has synchronized, have written
/// their activations. The release takes a microsecond.
__device__ inline void signal_dependents(const GroupedParams& params, const TileInfo& tile,
                                         int warps) {
  __syncwarp();
  if (lane_index() == 0) ptx::add_release(params.finished_warps + tile.m_tile, warps);
}

/// DRAM would stand idle until the sort has finished and the first tiles are scheduled. So one warp
/// of each block prefetches some weights of one of the first pairs to the L2 cache. It may read the
/// routing before the PDL wait, since the sort has vouched for that.
__device__ inline void prefetch_first_weights(const GemmParams& gemm) {
  const Tiling& tiling = gemm.tiling;
  const unsigned pair = blockIdx.x / tiling.prefetch_blocks;
  if (!gemm.is_first || pair >= gemm.routing.pairs()) return;
  const int expert = gemm.routing.expert(pair);
  if (expert == kNoId) return;
  const std::byte* tiles = gemm.weights[0].of_expert(gemm.weights[0].tiles, expert);
  ptx::prefetch_l2(tiles + blockIdx.x % tiling.prefetch_blocks * tiling.prefetch_bytes,
                   tiling.prefetch_bytes);
}

/// The scheduler warp of a block that has `kConsumerWarps`.
template <class Input, int kConsumerWarps, class Descriptor>
class TileScheduler {
 public:
  __device__ TileScheduler(const GroupedParams& params, const Pipeline& descriptors)
      : params_(params), descriptors_(descriptors), m_tiles_(*params.sorted.m_tile_count) {}

  /// Takes the next tile, and publishes its descriptor once its input is ready. After the last tile
  /// it publishes an empty one, and returns false.
  __device__ bool schedule_next() {
    const int index = uniform(lane_ == 0 ? atomicAdd(params_.next_tile, 1) : 0);
    const int first_tiles = m_tiles_ * params_.gemms[0].tiling.n_blocks;
    const int tiles = first_tiles + m_tiles_ * params_.gemms[1].tiling.n_blocks;
    if (index < tiles) {
      const int gemm_index = index < first_tiles ? 0 : 1;
      schedule(gemm_index, index - gemm_index * first_tiles);
    } else {
      publish({}, [](Descriptor&) {});
    }
    return index < tiles;
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<Input, E4M3>;
  static constexpr int kLaneTokens = ceil_div(Descriptor::kTileM, kWarpSize);

  __device__ void schedule(int gemm_index, unsigned index) {
    const GemmParams& gemm = params_.gemms[gemm_index];
    const SwizzleGroup group = params_.sorted.groups[index / gemm.tiling.n_blocks];
    const unsigned in_group = index - group.first_m_tile * gemm.tiling.n_blocks;
    const int member = in_group % group.m_tiles;
    const int skipped = member * group.tile_m;
    TileInfo tile{.gemm = gemm_index,
                  .m_tile = group.first_m_tile + member,
                  .n_block = static_cast<int>(in_group / group.m_tiles),
                  .expert = group.expert,
                  .count = min(group.count - skipped, int{group.tile_m}),
                  .is_reused = group.m_tiles > 1};

    // All that does not depend on the previous GEMM is loaded before the wait for it.
    const auto sorted_row = [&](int i) {
      return group.first + skipped + min(i * kWarpSize + lane_, tile.count - 1);
    };
    ScoredPair pairs[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) pairs[i] = params_.sorted.pairs[sorted_row(i)];
    RowExponents row_exponents{};
    if (lane_ < Descriptor::kNTiles && tile.expert != kNoId) {
      const WeightParts& weights = gemm.weights[lane_ % kWarpNTiles];
      row_exponents = reinterpret_cast<const RowExponents*>(weights.of_expert(
          weights.row_exponents,
          tile.expert))[clamped_n_tile(gemm, tile.n_block * kConsumerWarps, lane_)];
    }
    const int writers = params_.gemms[0].tiling.n_blocks * kConsumerWarps;
    while (gemm_index > 0 && ptx::load_acquire(params_.finished_warps + tile.m_tile) < writers)
      continue;
    int exponents[kLaneTokens] = {};
    const auto input_row = [&](int i) -> int {
      return gemm.x.is_intermediate ? sorted_row(i)
                                    : static_cast<unsigned>(pairs[i].pair) / gemm.x.pairs_per_row;
    };
    if (kIsFp8 || (kHasExponents<Input> && gemm.x.is_intermediate)) {
      int any = 0;
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) any |= exponents[i] = gemm.x.largest[input_row(i)];
      tile.has_exponents = !kIsFp8 && __any_sync(ptx::kFullMask, any != 0);
    }

    publish(tile, [&](Descriptor& descriptor) {
      if (lane_ < Descriptor::kNTiles) descriptor.row_exponents[lane_] = row_exponents;
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        const int token = i * kWarpSize + lane_;
        const auto [pair, score] = pairs[i];
        const int output = is_last(gemm.epilogue) ? pair : sorted_row(i);
        if (token >= Descriptor::kTileM) break;
        if (kIsFp8 || kHasExponents<Input>) descriptor.exponents[token] = exponents[i];
        descriptor.tokens[token] = {row_of<Input>(gemm.x, input_row(i)),
                                    applies_scores(gemm.epilogue) ? score : 1,
                                    token < tile.count ? output : TileToken::kAbsent};
      }
    });
  }

  template <class WriteTokens>
  __device__ void publish(const TileInfo& tile, const WriteTokens& write_tokens) {
    const Stage stage = descriptors_.producer_acquire();
    auto& descriptor = *ptx::shared<Descriptor>(stage.data);
    if (lane_ == 0) descriptor.info = tile;
    write_tokens(descriptor);
    ptx::mbarrier_arrive(stage.barrier);
  }

  const int lane_ = lane_index();
  const GroupedParams& params_;
  Pipeline descriptors_;
  const int m_tiles_;
};

/// Waits for the next descriptor. Unless it is the empty one, this calls `visit(tile)` and returns
/// true.
template <class Descriptor, class Visit>
__device__ __forceinline__ bool visit_next_tile(Pipeline& descriptors, const Visit& visit) {
  const int index = descriptors.index();
  const Stage stage = descriptors.consumer_wait();
  const auto& descriptor = *ptx::shared<Descriptor>(stage.data);
  const TileInfo& tile = descriptor.info;
  const int count = uniform(tile.count);
  if (count == 0) return false;
  visit(WorkTile{{uniform(tile.gemm), uniform(tile.m_tile), uniform(tile.n_block),
                  uniform(tile.expert), count, tile.is_reused, tile.has_exponents},
                 index,
                 descriptor.tokens,
                 descriptor.exponents,
                 descriptor.row_exponents,
                 &tile});
  descriptors.consumer_release(stage);
  return true;
}

}  // namespace switchglu::cuda
