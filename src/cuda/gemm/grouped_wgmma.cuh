#pragma once

// The persistent, warp-specialized grouped GEMM on Hopper's WGMMA. `plan` calls it "prefill".
//
// It computes y^T = W x^T. The weights are WGMMA's A operand, which may come from registers, so
// they are dequantized there and never stored. The tokens are its B operand in shared memory, whose
// width varies in steps of 16 (48 for the rarer formats), so an expert with few tokens wastes
// little.
//
// `Config` is a `GemmConfig`: the codec, the activations' type X, and the columns that share a
// scale.
//
// One block stays on each SM, and takes *work tiles* from an atomic counter. A work tile is an
// M-tile, which is up to 144 (token, expert) pairs of one expert, by 16 N-tiles of 16 weight rows
// each: eight of gate with the same eight of up, or 16 of one matrix. The main loop walks K in
// K-tiles of 128 columns, or of 64 for 16- and 32-bit weights, with one K-tile in each pipeline
// stage.
//
// No other block fills this one's gaps, so whatever waits for global memory has a warp of its own:
//
//   warp 10          descriptors        warps 8, 9          stages            warps 0 to 7
//  +-----------+    (4 slots; every    +------------+   (2 to 8 of them)    +------------------+
//  | scheduler | --> other warp  ----> | producers  | ---- full ----------> | consumers:       |
//  +-----------+     reads them)       | TMA and    | <--- empty ---------- | dequantize,      |
//        ^   ^                         | cp.async   |                       | WGMMA, epilogue  |
//        |   +------- throttle ------- +------------+                       +------------------+
//        |                                                warp 11                    |
//        +------ `finished_warps`, from any block ----- | signaller | <-- epilogue barrier
//
//   scheduler   Takes a tile, and looks up its tokens' rows and routing weights. The throttle holds
//               it until the producers near the end of the previous tile, because a tile that is
//               taken early may leave another block idle.
//   producers   Each loads one warpgroup's packed weights by TMA. Together they gather the
//               tokens by `cp.async`, into WGMMA's 128-byte swizzle.
//   consumers   Two warpgroups run in ping-pong. A warp owns two N-tiles by all the tokens, which
//               is 144 float32 accumulators in each thread. Gate and up share lanes, so the
//               activation is their epilogue. Down's epilogue applies the routing weights, and a
//               later kernel sums.
//   signaller   One launch runs gate and up's tiles, and then down's. A down tile needs all of its
//               M-tile's activations, so its scheduler spins on `finished_warps`. This warp raises
//               the counter, which spares the consumers the microsecond that the release takes.
//
// Everything here is inlined by force: a WGMMA cannot stay in flight in a kernel that makes calls.

#include "cuda/dequant/dequantizer.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/pipeline/producer.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace switchglu::cuda {

/// Tokens lie in a stage eight by eight. Each 128-byte segment of the eight is one swizzle atom.
template <class Config>
struct SwizzledStageLayout {
  static constexpr int kConsumerWarps = GroupedWgmmaShape::kConsumerWarps;
  /// A producer loads so many tokens' addresses at once.
  static constexpr int kBatch = GroupedWgmmaShape::kTileM / 3;
  static constexpr int kSegmentStride = kMmaTokens * kSegmentBytes;
  static constexpr int kEightTokenStride = subtiles_per_k_tile(Config::kBits) * kSegmentStride;

  /// Returns the K-tiles in a stage.
  __device__ static int k_tiles(const Tiling& /*tiling*/) { return 1; }
  __device__ static int chunk_offset(const Tiling& /*tiling*/, unsigned token, unsigned chunk) {
    return token / kMmaTokens * kEightTokenStride + token % kMmaTokens * kSegmentBytes +
           (chunk ^ token % kMmaTokens) * 16;
  }
};

/// A consumer warp's part of one work tile.
template <class Config>
class WgmmaConsumer {
  using X = typename Config::X;
  using Shape = GroupedWgmmaShape;
  using StageLayout = SwizzledStageLayout<Config>;
  static constexpr int kConsumerThreads = Shape::kConsumerWarps * kWarpSize;
  static constexpr int kSubtileSteps = kSubtileK / Config::kScaleK;
  /// So many k16 steps of each N-tile are dequantized, and then issued as one commit group.
  static constexpr int kGroupMmas = 2;
  /// Each WGMMA width is a main loop of its own, so only the common formats have them all.
  static constexpr bool kIsCommon = Config::kBits == 4 && Config::kIsSpecialized;
  static constexpr int kWidthStep = (kIsCommon ? 1 : 3) * Shape::kStepM;
  /// With more tokens than this, the second warpgroup starts a tile one stage behind the first, so
  /// that one's epilogue hides behind the other's WGMMAs.
  static constexpr int kPingPongTokens = 64;

 public:
  __device__ WgmmaConsumer(const GroupedParams& params, const WorkTile& tile, int warp,
                           int ping_pong_barrier)
      : gemm_(params.gemms[tile.gemm]),
        k_tile_(Config::k_tile(params.gemms[0].layout)),
        weights_start_(params.gemms[0].tiling.weights_start + warp * kWarpNTiles * k_tile_.bytes),
        tile_(tile),
        warp_(warp),
        ping_pong_barrier_(ping_pong_barrier),
        dequantizers_{Dequantizer<Config>(row_exponents(0)),
                      Dequantizer<Config>(row_exponents(1))} {}

  __device__ __forceinline__ void run(Pipeline& pipeline) {
    const int first_warp_tile = tile_.n_block * Shape::kConsumerWarps;
    const auto has_rows = [&](int warpgroup) {
      return n_tile_of(gemm_, first_warp_tile + warpgroup * kWarpgroupWarps, 0) <
             gemm_.layout.n_tiles;
    };
    WarpEpilogue<X, WgmmaConsumer> epilogue(gemm_, tile_, first_warp_tile + warp_);
    if (tile_.expert == kNoId) {
      clear<Shape::kTileM>();  // Pairs without an expert get rows of zeros.
    } else if (has_rows(warp_ / kWarpgroupWarps)) {
      const bool ping_pongs = tile_.count > kPingPongTokens && has_rows(1);
      if (ping_pongs && warp_ >= kWarpgroupWarps)
        ptx::bar_sync(ping_pong_barrier_, kConsumerThreads);
      main_loop(pipeline, ping_pongs && warp_ < kWarpgroupWarps);
    } else {
      // A warpgroup past the end of the matrix still has to release the stages.
      for (int i = 0; i < gemm_.layout.k_tiles; ++i)
        pipeline.consumer_release(pipeline.consumer_wait());
    }
    epilogue.run(*this);
  }

 private:
  /// Runs the loop of the narrowest WGMMA that holds the tile's tokens.
  template <int kTokens = kWidthStep>
  __device__ __forceinline__ void main_loop(Pipeline& pipeline, bool leads) {
    if constexpr (kTokens < Shape::kTileM) {
      if (tile_.count > kTokens) return main_loop<kTokens + kWidthStep>(pipeline, leads);
    }
    clear<kTokens>();
#pragma unroll 1
    for (int left = gemm_.layout.k_tiles; left > 0; --left, leads = false) {
      const Stage stage = pipeline.consumer_wait();
#pragma unroll
      for (int subtile = 0; subtile < subtiles_per_k_tile(Config::kBits); ++subtile) {
        multiply_subtile<kTokens>(stage.data, subtile);
      }
      if (kTokens > kPingPongTokens && leads) ptx::bar_arrive(ping_pong_barrier_, kConsumerThreads);
      // A WGMMA in flight across the loop's back edge would tie up its operands' registers for the
      // whole kernel, once for each width. The other warpgroup keeps the tensor cores busy.
      ptx::wgmma_wait<0>();
      pipeline.consumer_release(stage);
    }
#pragma unroll
    for (int i = 0; i < kWarpNTiles * kTokens / 2; ++i)
      ptx::fence_operand(accumulators_[i % 2][i / 2]);
  }

  /// Multiplies 64 columns. It dequantizes each commit group's A fragments while the group before
  /// runs, and leaves the last group running.
  template <int kTokens>
  __device__ __forceinline__ void multiply_subtile(std::uint32_t stage, int subtile) {
    const std::uint32_t weights = stage + weights_start_;
    const ScaleFragment<Config, typename Dequantizer<Config>::Scales, kWarpNTiles, kSubtileSteps>
        scales(k_tile_, weights, k_tile_.bytes, subtile * kSubtileSteps);
    std::uint32_t codes[kWarpNTiles][Config::kBits];
#pragma unroll
    for (int n_tile = 0; n_tile < kWarpNTiles; ++n_tile) {
      load_words(codes[n_tile], weights + n_tile * k_tile_.bytes + k_tile_.codes_start +
                                    subtile * subtile_bytes(Config::kBits));
    }
    const std::uint64_t tokens = ptx::swizzle_128b_descriptor(
        stage + subtile * StageLayout::kSegmentStride, StageLayout::kEightTokenStride);
#pragma unroll
    for (int first = 0; first < kSubtileK / 16; first += kGroupMmas) {
      uint4 fragments[kGroupMmas][kWarpNTiles];
#pragma unroll
      for (int i = 0; i < kGroupMmas * kWarpNTiles; ++i) {
        const int mma = first + i / kWarpNTiles;
        const int n_tile = i % kWarpNTiles;
        const int step = mma * 16 / Config::kScaleK;
        const auto group =
            dequantizers_[n_tile].group(scales.scales[n_tile][step], scales.offsets[n_tile][step]);
        uint4& a = fragments[mma - first][n_tile];
        a = Dequantizer<Config>::fragment(group, codes[n_tile], mma);
        ptx::fence_operand(a.x), ptx::fence_operand(a.y), ptx::fence_operand(a.z),
            ptx::fence_operand(a.w);
      }
      ptx::wgmma_fence();
      // A descriptor counts in 16 bytes, so 2 is one k16 step.
#pragma unroll
      for (int i = 0; i < kGroupMmas * kWarpNTiles; ++i) {
        ptx::wgmma<X, kTokens>(accumulators_[i % kWarpNTiles],
                               fragments[i / kWarpNTiles][i % kWarpNTiles],
                               tokens + 2 * (first + i / kWarpNTiles));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kWarpNTiles * kTokens / 2; ++i) accumulators_[i % 2][i / 2] = 0;
  }

  /// Returns the bounds on the scales of this lane's two rows, which loading has measured.
  __device__ char2 row_exponents(int n_tile) const {
    const auto* rows =
        reinterpret_cast<const char2*>(tile_.row_exponents + warp_ * kWarpNTiles + n_tile);
    return rows[lane_index() / 4];
  }

  // The epilogue reads the accumulators 16 tokens at a time, through the rest of this class.
  friend WarpEpilogue<X, WgmmaConsumer>;
  using Batch = float[kWarpNTiles][Shape::kStepM / 2];
  static constexpr int kBatchMmas = Shape::kStepM / kMmaTokens;
  static constexpr bool kRounds = true;  ///< down's rows go to the sum in 16 bits

  /// Returns the powers of two that dequantizing left out of this lane's rows, to stay in X's
  /// range.
  __device__ float2 row_scales(int n_tile) const { return dequantizers_[n_tile].row_scales(); }

  /// Only the `kHot` path, which nearly every tile takes, is unrolled.
  template <bool kHot, class Finish>
  __device__ __forceinline__ void for_each_batch(const Finish& finish) const {
    if constexpr (kHot && kIsCommon) {
#pragma unroll
      for (int first = 0; first < Shape::kTileM; first += Shape::kStepM) {
        if (first >= tile_.count) break;
        finish(first, [&](int n_tile, int i) { return accumulators_[n_tile][first / 2 + i]; });
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < tile_.count; first += Shape::kStepM) {
        Batch batch;
        select_batch(first, batch);
        finish(first, [&](int n_tile, int i) { return batch[n_tile][i]; });
      }
    }
  }

  /// Registers cannot be indexed, so a loop that is not unrolled selects its batch by branching.
  template <int kFirst = 0>
  __device__ __forceinline__ void select_batch(int first, Batch& batch) const {
    if constexpr (kFirst + Shape::kStepM < Shape::kTileM) {
      if (first != kFirst) return select_batch<kFirst + Shape::kStepM>(first, batch);
    }
#pragma unroll
    for (int i = 0; i < Shape::kStepM; ++i) {
      ptx::fence_operand(batch[i % 2][i / 2] = accumulators_[i % 2][(kFirst + i) / 2]);
    }
  }

  const GemmParams& gemm_;
  const KTileLayout k_tile_;
  const int weights_start_;  ///< of this warp's two K-tiles in a stage
  const WorkTile& tile_;
  const int warp_;
  const int ping_pong_barrier_;
  const Dequantizer<Config> dequantizers_[kWarpNTiles];
  float accumulators_[kWarpNTiles][Shape::kTileM / 2];  ///< set only as far as the WGMMA is wide
};

template <class Config>
__global__ void __launch_bounds__(GroupedWgmmaShape::kThreads, 1)
    grouped_wgmma_kernel(const __grid_constant__ GroupedParams params) {
  using Shape = GroupedWgmmaShape;
  using Descriptor = TileDescriptor<Shape::kTileM, Shape::kConsumerWarps * kWarpNTiles>;
  constexpr int kProducerWarps = Shape::kConsumerWarps / kWarpgroupWarps;
  constexpr int kSchedulerWarp = Shape::kConsumerWarps + kProducerWarps;
  constexpr int kEpilogueBarrierThreads = (Shape::kConsumerWarps + 1) * kWarpSize;
  // The throttle opens when this many stages of a tile are still to be loaded.
  constexpr int kLeadStages = 3;

  struct SharedStorage {
    Descriptor descriptors[kDescriptorStages];
    Pipeline::Barriers stage_barriers, descriptor_barriers;
    std::uint64_t throttle;
  };
  static_assert(sizeof(SharedStorage) <= Shape::kStaticBytes);
  __shared__ SharedStorage shared;
  extern __shared__ __align__(1024) std::byte swizzled_stages[];

  // Two GEMMs in one launch have one format, so the first's stages serve both.
  const Tiling& tiling = params.gemms[0].tiling;
  Pipeline pipeline(swizzled_stages, shared.stage_barriers, tiling.stages, tiling.stage_bytes);
  Pipeline descriptors(shared.descriptors, shared.descriptor_barriers, kDescriptorStages,
                       sizeof(Descriptor));
  const std::uint32_t throttle = ptx::shared_address(&shared.throttle);
  // Each pipeline's counts are the arrivals that fill a stage, and those that release it.
  pipeline.init(threadIdx.x, kProducerWarps * kProducerArrivals, Shape::kConsumerWarps * kWarpSize);
  descriptors.init(threadIdx.x, kWarpSize, Shape::kThreads - kWarpSize);
  if (threadIdx.x == 0) ptx::mbarrier_init(throttle, kProducerWarps * kWarpSize);
  __syncthreads();
  // The sort, which still runs, writes neither the weights nor the routing.
  if (warp_index() == 0) prefetch_first_weights(params.gemms[0]);
  ptx::pdl_wait_and_trigger();

  const auto for_each_tile = [&](const auto& visit) SWITCHGLU_INLINE_LAMBDA {
    while (visit_next_tile<Descriptor>(descriptors, visit)) continue;
  };
  // Warps drift apart by at most the descriptors in flight, so each of those has its own two named
  // barriers. Barrier 0 is `__syncthreads`.
  const auto ping_pong_barrier = [](const WorkTile& tile) { return 1 + tile.stage; };
  const auto epilogue_barrier = [](const WorkTile& tile) {
    return 1 + kDescriptorStages + tile.stage;
  };

  const int warp = warp_index();
  if (warp < Shape::kConsumerWarps) {
    // The consumers take the registers that the third warpgroup gives up: 2 x 216 + 72 = 3 x 168.
    ptx::setmaxnreg_inc<216>();
    for_each_tile([&](const WorkTile& tile) SWITCHGLU_INLINE_LAMBDA {
      WgmmaConsumer<Config>(params, tile, warp, ping_pong_barrier(tile)).run(pipeline);
      if (has_dependents(params, tile))
        ptx::bar_arrive(epilogue_barrier(tile), kEpilogueBarrierThreads);
    });
    return;
  }

  ptx::setmaxnreg_dec<72>();
  if (warp < kSchedulerWarp) {
    // The producers fill each stage once both warpgroups have released it.
    for_each_tile([&](const WorkTile& tile) SWITCHGLU_INLINE_LAMBDA {
      const Producer<Config, SwizzledStageLayout<Config>> producer(params, tile,
                                                                   warp - Shape::kConsumerWarps);
      const int k_tiles = producer.k_tiles();
      for (int k_tile = 0;; ++k_tile) {
        if (k_tile == max(k_tiles - kLeadStages, 0)) ptx::mbarrier_arrive(throttle);
        if (k_tile == k_tiles) break;
        producer.fill(pipeline.producer_acquire(), k_tile);
      }
    });
    ptx::cp_async_wait_all();
  } else if (warp == kSchedulerWarp) {
    // The scheduler waits for the throttle after each tile.
    TileScheduler<typename Config::X, Shape::kConsumerWarps, Descriptor> scheduler(params,
                                                                                   descriptors);
    for (int phase = 0; scheduler.schedule_next(); phase ^= 1) ptx::mbarrier_wait(throttle, phase);
  } else {
    // The signaller waits for all eight consumers' epilogues of a gate and up tile.
    for_each_tile([&](const WorkTile& tile) SWITCHGLU_INLINE_LAMBDA {
      if (!has_dependents(params, tile)) return;
      ptx::bar_sync(epilogue_barrier(tile), kEpilogueBarrierThreads);
      signal_dependents(params, tile, Shape::kConsumerWarps);
    });
  }
}

}  // namespace switchglu::cuda
