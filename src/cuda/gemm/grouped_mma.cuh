#pragma once

// The persistent, warp-specialized grouped GEMM on `mma.sync`, for tens of tokens and for whatever
// the prefill kernels cannot take. `plan` calls it "stream". It is bound by bandwidth: an expert's
// weights stream past all of its tokens once.
//
// A few blocks stay on each SM and take work tiles from the scheduler. A work tile is up to 32
// pairs of one expert by eight N-tiles.
//
//   warp 4         schedules a tile and produces its stages, tile after tile, so that DRAM
//                  stays busy across their ends.
//   warps 0 to 3   consume. Each owns two N-tiles, so each token that it loads serves both:
//                  the same rows of gate and up, or 32 rows of one matrix.

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/warp_mma.cuh"
#include "cuda/pipeline/producer.cuh"

namespace switchglu::cuda {

/// Tokens lie in a stage row by row.
template <class Shape>
struct PaddedStageLayout {
  static constexpr int kConsumerWarps = Shape::kConsumerWarps;
  /// A producer loads so many tokens' addresses at once.
  static constexpr int kBatch = Shape::kTileM / 4;
  static constexpr int kSegmentStride = kSegmentBytes;

  __device__ static int k_tiles(const Tiling& tiling) { return tiling.stage_k_tiles; }
  __device__ static int chunk_offset(const Tiling& tiling, int token, int chunk) {
    return token * tiling.token_stride + chunk * 16;
  }
};

/// A consumer warp's part of one work tile.
template <class Config>
class MmaConsumer {
 public:
  using Shape = GroupedMmaShape;
  using Descriptor = TileDescriptor<Shape::kTileM>;

  __device__ MmaConsumer(const GroupedParams& params, const WorkTile& tile, int warp)
      : params_(params), tile_(tile), warp_(warp) {}

  __device__ __forceinline__ void run(Pipeline& pipeline) {
    if (tile_.expert != kNoId) main_loop(pipeline, params_.gemms[tile_.gemm].layout.k_tiles);
    const WorkTile tile = tile_.reload();
    WarpEpilogue<typename Config::X, MmaConsumer>(params_.gemms[tile.gemm], tile,
                                                  tile.n_block * Shape::kConsumerWarps + warp_)
        .run(*this);
    if (has_dependents(params_, tile)) signal_dependents(params_, tile, 1);
  }

  // `WarpEpilogue` reads the accumulators through these.

  static constexpr int kBatchMmas = 1;
  static constexpr bool kIsPrefill = false;
  static constexpr bool kScalesInputs = false;

  __device__ static float2 row_scales(int /*n_tile*/) { return {1, 1}; }

  template <bool kHot, class Finish>
  __device__ __forceinline__ void for_each_batch(const Finish& finish) const {
#pragma unroll
    for (int first = 0; first < Shape::kTileM; first += kMmaTokens) {
      if (first >= tile_.count) break;
      finish(first, [&](int n_tile, int i) { return mma_.sums[n_tile][first / kMmaTokens][i]; });
    }
  }

 private:
  __device__ __forceinline__ void main_loop(Pipeline& pipeline, int k_tiles) {
    // The two GEMMs' stages are alike, and the first's layout needs no indexed load.
    const Tiling& tiling = params_.gemms[0].tiling;
    const KTileLayout k_tile = Config::k_tile(params_.gemms[0].layout);
    for (int left = k_tiles; left > 0; left -= tiling.stage_k_tiles) {
      const Stage stage = pipeline.consumer_wait();
      const Operands operands{
          stage.data + tiling.weights_start + warp_ * kWarpNTiles * tiling.n_tile_stride,
          tiling.n_tile_stride, stage.data, tiling.token_stride, ceil_div(tile_.count, kMmaTokens)};
      if (tile_.count <= kMmaTokens) {
        mma_.template add<1>(k_tile, operands, min(left, tiling.stage_k_tiles));
      } else {
        mma_.add(k_tile, operands, min(left, tiling.stage_k_tiles));
      }
      pipeline.consumer_release(stage);
    }
  }

  const GroupedParams& params_;
  const WorkTile& tile_;
  const int warp_;
  WarpMma<Config, kWarpNTiles, Shape::kTileM / kMmaTokens> mma_;
};

/// It also runs the consumers of prefill_mma.cuh. Each four consumer warps have one producer warp,
/// and the first of those is the scheduler too.
template <class Config, class Consumer, class Shape = typename Consumer::Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    grouped_mma_kernel(const __grid_constant__ GroupedParams params) {
  using Descriptor = typename Consumer::Descriptor;
  constexpr int kProducerWarps = Shape::kConsumerWarps / kWarpgroupWarps;
  extern __shared__ __align__(128) std::byte padded_stages[];
  __shared__ Descriptor descriptor_stages[Shape::kDescriptorStages];
  __shared__ Pipeline::Barriers stage_barriers, descriptor_barriers;
  static_assert(sizeof(descriptor_stages) + 2 * sizeof(Pipeline::Barriers) <= Shape::kStaticBytes);

  const Tiling& tiling = params.gemms[0].tiling;
  Pipeline pipeline(padded_stages, stage_barriers, tiling.stages, tiling.stage_bytes);
  Pipeline descriptors(descriptor_stages, descriptor_barriers, Shape::kDescriptorStages,
                       sizeof(Descriptor));
  pipeline.init(threadIdx.x, kProducerWarps * kProducerArrivals, Shape::kConsumerWarps * kWarpSize);
  descriptors.init(threadIdx.x, kWarpSize, Shape::kThreads);
  __syncthreads();
  if (warp_index() == 0) prefetch_first_weights(params.gemms[0]);
  ptx::pdl_wait_and_trigger();

  const int warp = warp_index();
  if (warp < Shape::kConsumerWarps) {
    const auto consume = [&](const WorkTile& tile) SWITCHGLU_INLINE_LAMBDA {
      Consumer(params, tile, warp).run(pipeline);
    };
    while (visit_next_tile<Descriptor>(descriptors, consume)) continue;
    return;
  }

  const int rank = kProducerWarps == 1 ? 0 : warp - Shape::kConsumerWarps;
  const auto produce = [&](const WorkTile& tile) SWITCHGLU_INLINE_LAMBDA {
    const Producer<Config, PaddedStageLayout<Shape>> producer(params, tile, rank);
    for (int k_tile = 0; k_tile < producer.k_tiles(); k_tile += tiling.stage_k_tiles) {
      producer.fill(pipeline.producer_acquire(), k_tile);
    }
  };
  TileScheduler<typename Config::X, Shape::kConsumerWarps, Descriptor> scheduler(params,
                                                                                 descriptors);
  do {
    if (rank == 0) scheduler.schedule_next();
  } while (visit_next_tile<Descriptor>(descriptors, produce));
  ptx::cp_async_wait_all();
}

}  // namespace switchglu::cuda
