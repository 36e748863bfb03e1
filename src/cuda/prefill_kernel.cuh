#pragma once

// The products for prefill, on Hopper's warpgroup MMA.
//
// One block stays on each multiprocessor and takes tiles from the queue. A tile is up to 144 pairs
// of one expert by 16 strips: eight of gate with the same eight of up, or 16 of one matrix. With no
// other block to fill its gaps, whatever waits for global memory has a warp of its own:
//
//   warps 0 to 7    multiply
//   warps 8 and 9   fetch
//   warp 10         dispatches, only just ahead of them: a tile taken early may leave a block idle
//   warp 11         reports finished tiles

#include "cuda/prefill_share.cuh"
#include "cuda/queue.cuh"
#include "cuda/variant.h"

namespace switchglu::cuda {

template <class V>
class PrefillBlock {
  static constexpr int kFetchers = kPrefillWarps / kGroupWarps;
  /// The dispatcher takes a tile when this many stages of the one before are still to be fetched.
  static constexpr int kLeadStages = 3;
  using TileNotice = Notice<kPrefillTokens, kPrefillWarps * kWarpStrips>;

 public:
  struct Shared {
    TileNotice notices[kNotices];
    Ring::Barriers stage_barriers, notice_barriers;
    std::uint64_t hunger;  ///< a barrier that completes when it is time for another tile
  };
  static_assert(sizeof(Shared) <= kPrefillOverheadBytes);

  __device__ __forceinline__ PrefillBlock(const Chain& chain, std::byte* stages, Shared& shared)
      : chain_(chain),
        ring_(stages, shared.stage_barriers, chain.products[0].tiling.stages,
              chain.products[0].tiling.stage_bytes),
        notices_(shared.notices, shared.notice_barriers, kNotices, sizeof(TileNotice)),
        hunger_(ptx::shared_address(&shared.hunger)) {
    ring_.init(threadIdx.x, kFetchers * kFetchArrivals, kPrefillWarps * kWarpSize);
    notices_.init(threadIdx.x, kWarpSize, kPrefillThreads - kWarpSize);
    if (threadIdx.x == 0) ptx::barrier_init(hunger_, kFetchers * kWarpSize);
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    const int warp = warp_index();
    if (warp < kPrefillWarps) {
      ptx::take_registers<216>();
      return multiply(warp);
    }
    ptx::yield_registers<72>();
    const int helper = warp - kPrefillWarps;
    if (helper < kFetchers) return fetch(helper);
    helper == kFetchers ? dispatch() : report_tiles();
  }

 private:
  // Warps drift apart by at most a ring of notices, so each of its slots has its own numbered
  // barriers.
  __device__ static int turnstile(const Assignment& tile) { return 1 + tile.slot; }
  __device__ static int finish_line(const Assignment& tile) { return 1 + kNotices + tile.slot; }
  static constexpr int kFinishers = (kPrefillWarps + 1) * kWarpSize;

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Visit& visit) {
    while (read_notice<TileNotice>(notices_, visit)) continue;
  }

  __device__ __forceinline__ void multiply(int warp) {
    for_each_tile([&](const Assignment& tile) SWITCHGLU_INLINED {
      PrefillShare<V>(chain_, tile, warp, turnstile(tile)).run(ring_);
      if (is_awaited(chain_, tile)) ptx::pass(finish_line(tile), kFinishers);
    });
  }

  __device__ __forceinline__ void fetch(int warp) {
    for_each_tile([&](const Assignment& tile) SWITCHGLU_INLINED {
      const Fetcher<V, PrefillStaging<V>> fetcher(chain_, tile, warp);
      const int slabs = fetcher.slabs();
      for (int slab = 0;; ++slab) {
        if (slab == max(slabs - kLeadStages, 0)) ptx::barrier_arrive(hunger_);
        if (slab == slabs) break;
        fetcher.fill(ring_.next_free(), slab);
      }
    });
    ptx::wait_for_copies();
  }

  __device__ __forceinline__ void dispatch() {
    Dispatcher<typename V::X, kPrefillWarps, TileNotice> dispatcher(chain_, notices_);
    for (int parity = 0; dispatcher.post(); parity ^= 1) ptx::barrier_wait(hunger_, parity);
  }

  __device__ __forceinline__ void report_tiles() {
    for_each_tile([&](const Assignment& tile) SWITCHGLU_INLINED {
      if (!is_awaited(chain_, tile)) return;
      ptx::meet(finish_line(tile), kFinishers);
      report(chain_, tile, kPrefillWarps);
    });
  }

  const Chain& chain_;
  Ring ring_;
  Ring notices_;
  const std::uint32_t hunger_;
};

template <class V>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_kernel(const __grid_constant__ Chain chain) {
  extern __shared__ __align__(1024) std::byte swizzled_stages[];
  __shared__ typename PrefillBlock<V>::Shared shared;
  PrefillBlock<V> block(chain, swizzled_stages, shared);
  if (warp_index() == 0) warm_up(chain.products[0]);
  ptx::await_previous_kernel();
  block.run();
}

template <class X>
Entry<Chain> prefill_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return prefill_kernel<V>; });
}

}  // namespace switchglu::cuda
