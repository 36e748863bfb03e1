#pragma once

// A chain's part in running a cache of experts that live in host memory.
//
// Every block sees for itself which of the token's experts are missing. Slot 0 stands in for those,
// with a score of 0, so the pipeline is that of resident experts. The first block hands the misses
// to the CPU, waits for it, and tells the other blocks through the exchange. They then read the
// CPU's result as one more bias of down.

#include "cuda/chain/block.cuh"
#include "cuda/chain/exchange.cuh"
#include "cuda/gemm/gemv.cuh"
#include "cuda/ops/polling.cuh"

namespace switchglu::cuda::chain {

/// No running kernel writes the map, so this need not follow the PDL wait. `rank` is among the
/// epilogue's threads.
__device__ __forceinline__ void load_slot_map(const ChainParams& chain, int rank) {
#pragma unroll 1
  for (int expert = rank; expert < chain.top_k.experts; expert += Shape::kEpilogueThreads)
    storage.slot_of_expert[expert] = chain.cache.slot_of_expert[expert];
}

/// Turns the ids that this warp has just written into slots.
__device__ __forceinline__ void look_up_slots(int top_k) {
  __syncwarp();
  const int k = lane_index();
  const int expert = k < top_k ? storage.ids[k] : kNoId;
  const int slot = k < top_k ? storage.slot_of_expert[expert] : 0;
  if (k < top_k) {
    storage.ids[k] = max(slot, 0);
    storage.missed[k] = slot == kNoId ? expert : kNoId;
  }
  const int misses = __popc(__ballot_sync(ptx::kFullMask, slot == kNoId));
  if (k == 0) storage.misses = misses;
}

/// The experts' x as the host gets it: the block's own copy, times the factor that it lacks.
struct StagedInput {
  int columns;

  template <class Group>
  __device__ void write(std::byte* to, int /*tokens*/, DType /*dtype*/) const {
    using Vector = HandoffVector<X>;
    static_assert(sizeof(Vector) == Shape::kChunkBytes);
    for_each_column<Group>(columns / Vector::kLength, [&](int chunk) {
      Vector values = *ptx::shared<Vector>(dynamic_address(chunk_offset(chunk)));
      for (X& value : values) value = from_float<X>(to_float(value) * storage.input_scales[0]);
      reinterpret_cast<Vector*>(to)[chunk] = values;
    });
  }
};

/// One warp of the first block calls this. Down's x replaces the staged one only after it returns.
__device__ __noinline__ void hand_off_misses(const ChainParams& chain) {
  using Warp = Polling<CooperativeWarp>;
  const ChainCache& cache = chain.cache;
  const Routing routing{.scores = storage.scores, .tokens = 1, .top_k = cache.request.top_k};
  cache.handoff.post<Warp>(cache.request, routing,
                           StagedInput{chain.gemvs[ChainGemv::kGateUp].layout.k},
                           [](int k) { return storage.missed[k]; });
  Warp::sync();
  const std::uint32_t has_result = cache.handoff.await_result<Warp>(cache.timeout_seconds);
  __threadfence_system();
  if (lane_index() < 2) ptx::store_relaxed(chain.host_outcome + lane_index(), has_result);
}

/// The warp that has selected calls this, once it has written the scores.
__device__ __forceinline__ void serve_misses(const ChainParams& chain) {
  const int k = lane_index();
  const int top_k = chain.cache.request.top_k;
  if (blockIdx.x == 0 && k == 0) {
    CooperativeBlock::atomic_add(chain.cache.counts->hits, top_k - storage.misses);
    CooperativeBlock::atomic_add(chain.cache.counts->on_host, storage.misses);
  }
  if (storage.misses == 0) return;
  if (blockIdx.x == 0) hand_off_misses(chain);
  if (k < top_k && storage.missed[k] != kNoId) storage.scores[k] = 0;
}

/// Returns two columns of the CPU's result, which are NaN if it has failed or stalled.
__device__ __forceinline__ float2 host_result(const ChainParams& chain, int column) {
  if (poll(reinterpret_cast<const uint2*>(chain.host_outcome)).x == 0) return {NAN, NAN};
  __threadfence_system();
  const auto* y = reinterpret_cast<const volatile std::uint32_t*>(chain.cache.handoff.y);
  return Packed2<X>{y[column / 2]}.floats();
}

}  // namespace switchglu::cuda::chain
