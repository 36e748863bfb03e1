#pragma once

// The persistent, warp-specialized grouped GEMM on Hopper's WGMMA. `plan` calls it "prefill".
//
// It computes y^T = W x^T. The weights are WGMMA's A operand, which may come from registers, so
// they are dequantized there and never stored. The tokens are its B operand in shared memory, whose
// width varies in steps of 8 or 16 (48 for the rarer formats), so an expert with few tokens wastes
// little.
//
// `Config` is a `GemmConfig`: the codec, the activations' types, and the columns that share a
// scale. With `act_bits=8` the tokens come as E4M3, and the weights are turned into E4M3 too.
// `plan` calls that "prefill/fp8".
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

#include "cuda/gemm/warp_tile.cuh"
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
  static constexpr int kEightTokenStride =
      Config::kTileK * sizeof(typename Config::Input) / kSegmentBytes * kSegmentStride;

  static constexpr int subtile_offset(int subtile) {
    const int bytes = subtile * kSubtileK * sizeof(typename Config::Input);
    return bytes / kSegmentBytes * kSegmentStride + bytes % kSegmentBytes;
  }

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
  using Input = typename Config::Input;
  using Shape = GroupedWgmmaShape;
  using StageLayout = SwizzledStageLayout<Config>;
  /// Shared memory answers slowly while WGMMAs read it. So where registers allow, a whole K-tile is
  /// loaded at once, which also converts a group of 128's scales only once.
  static constexpr int kLoadSubtiles =
      Config::kIsFp8 || (Config::Codec::kHasZeroPoints && Config::kScaleK == kSubtileK) ? 2 : 1;
  using Registers = WarpTile<Config, Shape::kTileM, kLoadSubtiles>;
  static constexpr int kConsumerThreads = Shape::kConsumerWarps * kWarpSize;
  /// A WGMMA takes 32 bytes of each token.
  static constexpr int kSubtileMmas = kSubtileK * sizeof(Input) / 32;
  /// So many WGMMAs of each N-tile are dequantized, and then issued as one commit group.
  static constexpr int kGroupMmas = kSubtileMmas / 2;
  /// The FP8 kernel has no loop narrower than 64 tokens, and pads a smaller M-tile to that.
  static constexpr int kLeastWidth = Config::kIsFp8 ? 64 : (kIsCommon<Config> ? 16 : 48);
  /// Each width is a main loop of its own, so finer steps trade compile time for idle columns.
  static constexpr int next_width(int width) {
    return width + (!kIsCommon<Config> ? 48 : (width < 80 && !Config::kIsFp8 ? 8 : 16));
  }
  /// With more tokens than this, the second warpgroup starts a tile one stage behind the first, so
  /// that one's epilogue hides behind the other's WGMMAs.
  static constexpr int kPingPongTokens = 64;

 public:
  __device__ WgmmaConsumer(const GroupedParams& params, const WorkTile& tile, int warp,
                           int ping_pong_barrier)
      : gemm_(params.gemms[tile.gemm]),
        tile_(tile),
        warp_(warp),
        ping_pong_barrier_(ping_pong_barrier),
        registers_(params.gemms[0], tile, warp) {}

  __device__ __forceinline__ void run(Pipeline& pipeline) {
    const int first_warp_tile = tile_.n_block * Shape::kConsumerWarps;
    const auto has_rows = [&](int warpgroup) {
      return n_tile_of(gemm_, first_warp_tile + warpgroup * kWarpgroupWarps, 0) <
             gemm_.layout.n_tiles;
    };
    WarpEpilogue<typename Config::X, Registers> epilogue(gemm_, tile_, first_warp_tile + warp_);
    if (tile_.expert == kNoId) {
      registers_.template clear<Shape::kTileM>();  // Pairs without an expert get rows of zeros.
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
    epilogue.run(registers_);
  }

 private:
  /// Runs the loop of the narrowest WGMMA that holds the tile's tokens.
  template <int kTokens = kLeastWidth>
  __device__ __forceinline__ void main_loop(Pipeline& pipeline, bool leads) {
    if constexpr (kTokens < Shape::kTileM) {
      if (tile_.count > kTokens) return main_loop<next_width(kTokens)>(pipeline, leads);
    }
    registers_.template clear<round_up(kTokens, Shape::kStepM)>();
    const bool ends_halfway = (gemm_.layout.k - 1) % Config::kTileK < kSubtileK;
#pragma unroll 1
    for (int left = gemm_.layout.k_tiles; left > 0; --left, leads = false) {
      const Stage stage = pipeline.consumer_wait();
#pragma unroll
      for (int subtile = 0; subtile < subtiles_per_k_tile(Config::kBits);
           subtile += kLoadSubtiles) {
        if (subtile > 0 && left == 1 && ends_halfway) break;
        multiply<kTokens>(stage.data, subtile);
      }
      if (kTokens > kPingPongTokens && leads) ptx::bar_arrive(ping_pong_barrier_, kConsumerThreads);
      // A WGMMA in flight across the loop's back edge would tie up its operands' registers for the
      // whole kernel, once for each width. The other warpgroup keeps the tensor cores busy.
      ptx::wgmma_wait<0>();
      pipeline.consumer_release(stage);
    }
    registers_.template fence<kTokens>();
  }

  /// Multiplies the subtiles that are loaded together. It dequantizes each commit group's A
  /// fragments while the group before runs, and leaves the last group running.
  template <int kTokens>
  __device__ __forceinline__ void multiply(std::uint32_t stage, int first_subtile) {
    const auto weights = registers_.load(stage, first_subtile);
    if constexpr (Config::kHasExactFp8) {
      registers_.template fence<kTokens>();
      registers_.template change_scales<kTokens>(weights);
      registers_.template fence<kTokens>();
    }
#pragma unroll
    for (int first = 0; first < kLoadSubtiles * kSubtileMmas; first += kGroupMmas) {
      uint4 fragments[kGroupMmas][kWarpNTiles];
#pragma unroll
      for (int i = 0; i < kGroupMmas * kWarpNTiles; ++i) {
        uint4& a = fragments[i / kWarpNTiles][i % kWarpNTiles];
        a = registers_.fragment(weights, i % kWarpNTiles, first + i / kWarpNTiles);
        ptx::fence_operand(a.x), ptx::fence_operand(a.y), ptx::fence_operand(a.z),
            ptx::fence_operand(a.w);
      }
      // A descriptor counts in 16 bytes, so 2 is one WGMMA further.
      const std::uint64_t tokens =
          ptx::swizzle_128b_descriptor(stage, StageLayout::kEightTokenStride) +
          StageLayout::subtile_offset(first_subtile + first / kSubtileMmas) / 16 +
          2 * (first % kSubtileMmas);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kGroupMmas * kWarpNTiles; ++i) {
        ptx::wgmma<Input, kTokens>(registers_.accumulators[i % kWarpNTiles],
                                   fragments[i / kWarpNTiles][i % kWarpNTiles],
                                   tokens + 2 * (i / kWarpNTiles));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
  }

  const GemmParams& gemm_;
  const WorkTile& tile_;
  const int warp_;
  const int ping_pong_barrier_;
  Registers registers_;
};

template <class Config>
__global__ void __launch_bounds__(GroupedWgmmaShape::kThreads, 1)
    grouped_wgmma_kernel(const __grid_constant__ GroupedParams params) {
  using Shape = GroupedWgmmaShape;
  using Descriptor = TileDescriptor<Shape::kTileM, Shape::kConsumerWarps * kWarpNTiles>;
  constexpr int kDescriptorStages = Shape::kDescriptorStages;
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
    TileScheduler<typename Config::Input, Shape::kConsumerWarps, Descriptor> scheduler(params,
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
