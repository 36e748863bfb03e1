#pragma once

// A chain's consumer warps, which copy each GEMV's input and multiply the items.

#include "cuda/chain/block.cuh"
#include "cuda/chain/configs.h"
#include "cuda/chain/exchange.cuh"
#include "cuda/gemm/gemv.cuh"
#include "cuda/gemm/warp_mma.cuh"

namespace switchglu::cuda::chain {

/// Works out the block's share of one GEMV. A whole warp calls this.
__device__ inline void plan_gemv(const ChainParams& chain, int position) {
  const int index = chain.order[position];
  const ChainGemv& gemv = chain.gemvs[index];
  const BlockWork work = BlockWork::of(gemv);
  if (lane_index() != 0) return;
  storage.work[index] = work;
  storage.consumer_work[position] = {
      reinterpret_cast<const uint4*>(gemv.x + work.group * gemv.x_group_stride),
      gemv.x_chunks,
      gemv.config,
      work.rounds,
      gemv.task_tokens.value,
      gemv.x_stride,
      gemv.task_items.value * kSumsBytes,
      gemv.layout.k_tile};
}

/// Copies x from the exchange to shared memory, as soon as it is written.
template <bool kSwizzles>
__device__ __forceinline__ void gather_input(const uint4* x, int chunks) {
  constexpr int kLoads = kSwizzles ? 2 : 3;
  constexpr int kThreads = Shape::kConsumerThreads;
#pragma unroll 1
  for (int first = threadIdx.x; first < chunks; first += kLoads * kThreads) {
    auto* to = ptx::shared<uint4>(
        dynamic_address(kSwizzles ? chunk_offset(first) : first * Shape::kChunkBytes));
    uint4 values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) values[i] = pending_if(first + i * kThreads < chunks);
    poll(values, [&](int i) { return x + first + i * kThreads; });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kThreads < chunks) to[i * kThreads] = values[i];
    }
  }
}

/// Gathers a GEMV's x, and calls `multiply(item)` for each of this warp's items.
template <bool kSwizzles, class Multiply>
__device__ __forceinline__ void for_each_item(const ConsumerWork& work, const Multiply& multiply) {
  const int warp = threadIdx.x / kWarpSize;
  ConsumerState& state = storage.consumers[warp];
  unsigned round = state.round;
  const unsigned end = round + work.rounds;
  gather_input<kSwizzles>(work.x, work.x_chunks);
  ptx::cp_async_wait_all();
  const int gemv = state.gemv;
  storage.has_input.arrive_and_wait(gemv);
  if (lane_index() == 0) state = {gemv + 1, end};
#pragma unroll 1
  for (; round < end; ++round) {
    PipelineStage& stage = stage_of(round);
    ptx::mbarrier_wait(ptx::shared_address(&stage.full[warp / kWarpgroupWarps]), parity_of(round));
    const auto item =
        load_unaligned<ItemDescriptor>(&reinterpret_cast<const uint4&>(stage.items[warp]));
    if (item.k_tiles > 0) multiply(item);
    stage.empty.arrive();
  }
  storage.has_sums.arrive_and_wait(gemv);
}

template <class Config>
__device__ KTileLayout k_tile_of(const ConsumerWork& work) {
  Layout layout;
  layout.k_tile = work.k_tile;
  return Config::k_tile(layout);
}

// Were these main loops inlined, the compiler would keep the loop invariants of all formats in
// registers at once.

template <class Config>
__device__ __noinline__ void multiply_one_token(int gemv) {
  const ConsumerWork& work = storage.consumer_work[gemv];
  using Loop = GemvMainLoop<Config>;
  constexpr int kChunks = Config::kTileK / Loop::kChunkColumns;
  const KTileLayout k_tile = k_tile_of<Config>(work);
  const int lane = lane_index();
  for_each_item<true>(work, [&](const ItemDescriptor& item) SWITCHGLU_INLINE_LAMBDA {
    const float factor = *ptx::shared<float>(item.factor_address);
    Loop loop;
    int first = 0;
#pragma unroll 1
    do {
      loop.add(k_tile, item.weights + first * k_tile.bytes, dynamic_address(),
               min(item.k_tiles - first, Loop::kMaxKTiles), item.x_chunk + first * kChunks);
      first += Loop::kMaxKTiles;
    } while (first < item.k_tiles);
    // Lanes 4g and 4g + 1 each end up with one row's sum.
    const float2 sums = loop.sums();
    const bool is_odd = lane % 2 == 1;
    float sum =
        (is_odd ? sums.y : sums.x) + __shfl_xor_sync(ptx::kFullMask, is_odd ? sums.x : sums.y, 1);
    sum += __shfl_xor_sync(ptx::kFullMask, sum, 2);
    if (factor == 0) sum = 0;  // Nothing comes of the expert that stands in for a miss.
    if (lane % 4 < 2) ptx::shared<float>(item.sums)[lane / 4 * 2 + lane % 2] = factor * sum;
  });
}

template <class Config>
__device__ __noinline__ void multiply_tokens(int gemv) {
  const ConsumerWork& work = storage.consumer_work[gemv];
  const KTileLayout k_tile = k_tile_of<Config>(work);
  const int lane = lane_index();
  // Each lane names one row to `ldmatrix`. The last token stands in for any past it.
  const std::uint32_t x = dynamic_address(min(lane % 8, work.tokens - 1) * work.x_stride);
  for_each_item<false>(work, [&](const ItemDescriptor& item) SWITCHGLU_INLINE_LAMBDA {
    WarpMma<Config, 1, 1> warp;
    warp.add(k_tile, {item.weights, 0, x + item.x_chunk * Shape::kChunkBytes, 0, 1}, item.k_tiles);
    const float (&sums)[4] = warp.sums[0][0];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (const int token = lane % 4 * 2 + odd; token < work.tokens)
        ptx::shared<float2>(item.sums + token * work.sums_stride)[lane / 4] = {sums[odd],
                                                                               sums[odd + 2]};
    }
  });
}

/// Starts to copy the x that the previous kernel writes, and pads it.
__device__ __forceinline__ void load_first_input(const ChainGemv& gemv) {
  constexpr int kChunkColumns = Shape::kChunkBytes / sizeof(X);
  const int tokens = gemv.task_tokens.value;
  const int chunks = gemv.layout.k / kChunkColumns;
  const auto* x = reinterpret_cast<const uint4*>(gemv.x);
  ptx::pdl_wait_and_trigger();
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk * Shape::kChunkBytes < gemv.x_stride;
       chunk += Shape::kConsumerThreads) {
    const int to = tokens == 1 ? chunk_offset(chunk) : chunk * Shape::kChunkBytes;
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      ptx::cp_async_16(dynamic_address(token * gemv.x_stride + to), x + token * chunks + chunk,
                       chunk < chunks);
    }
  }
}

__device__ __forceinline__ void consume(const ChainParams& chain) {
  load_first_input(chain.gemvs[ChainGemv::kOutput]);
  for (;;) {
    const int gemv = storage.consumers[fresh_thread_index() / kWarpSize].gemv;
    if (gemv == chain.gemv_count) return;
    const ConsumerWork& work = storage.consumer_work[gemv];
    const bool is_one_token = work.tokens == 1;
    visit_config(work.config, [&]<class Config>(Config) SWITCHGLU_INLINE_LAMBDA {
      is_one_token ? multiply_one_token<Config>(gemv) : multiply_tokens<Config>(gemv);
    });
  }
}

}  // namespace switchglu::cuda::chain
