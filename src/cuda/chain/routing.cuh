#pragma once

// The top-k of a chain, which the epilogue warps of every block work out for the block's token.

#include "cuda/chain/misses.cuh"
#include "cuda/gemm/epilogue.cuh"

namespace switchglu::cuda::chain {

/// The producer starts as soon as there are ids, before the scores are worked out.
template <int kMaxExperts>
__device__ __noinline__ void select_experts(bool is_cached) {
  TopK op = storage.top_k;
  op.logits = storage.logits;
  op.dtype = op.bias_type = DType::kFloat32;
  op.routed = {storage.ids, storage.scores};
  op.shared_output = {storage.ids + op.rule.top_k, storage.scores + op.rule.top_k};
  storage.has_logits.wait();
  TopKSelector<CooperativeWarp, kMaxExperts>(op, 0).run([&] {
    if (is_cached) look_up_slots(op.rule.top_k);
    storage.has_ids.arrive();
  });
  __syncwarp();
}

/// Adds the parts of the logits in shared memory, as soon as they are written.
__device__ __forceinline__ void gather_logits(const ChainGemv& router, int token, int rank) {
  const int parts = router.n_tile_tasks.value;
  const int chunks = router.y_stride / 4;
  const auto* logits = static_cast<const uint4*>(router.y) + token * parts * chunks;
#pragma unroll 1
  for (int chunk = rank; chunk < chunks; chunk += Shape::kEpilogueThreads - kWarpSize) {
    reinterpret_cast<float4*>(storage.logits)[chunk] =
        gather_parts<Shape::kMaxRouterParts>(logits + chunk, chunks, parts);
  }
}

/// Two warps each look at half of the experts. The one with the largest logit there is nearly
/// always selected, so each block prefetches a share of its gate and up.
__device__ __forceinline__ void prefetch_likely_expert(const ChainParams& chain, int warp) {
  constexpr unsigned kIdBits = Shape::kMaxExperts - 1;
  const ChainGemv& gate_up = chain.gemvs[ChainGemv::kGateUp];
  const int n_tile = storage.work[ChainGemv::kGateUp].rank / 2;
  const WeightParts& matrix = gate_up.weights[storage.work[ChainGemv::kGateUp].rank % 2];
  std::byte* weights = matrix.tiles + gate_up.layout.n_tile_start(n_tile);
  const bool prefetches = chain.prefetches_likely_experts && n_tile < gate_up.layout.n_tiles;
  storage.has_logits.arrive_and_wait();
  if (!prefetches) return;
  unsigned best = 0;
#pragma unroll 2
  for (int expert = warp * kWarpSize + lane_index(); expert < chain.top_k.experts;
       expert += 2 * kWarpSize)
    best = max(best, (ordered_key(storage.logits[expert]) & ~kIdBits) | expert);
  int id = CooperativeWarp::max(best) & kIdBits;
  if (chain.cache) id = max(storage.slot_of_expert[id], 0);
  ptx::prefetch_l2(matrix.of_expert(weights, id), gate_up.layout.n_tile_bytes);
}

/// The last warp selects. `rank` is among the epilogue's threads.
__device__ __forceinline__ void route(const ChainParams& chain, int rank) {
  if (rank < Shape::kEpilogueThreads - kWarpSize) {
    gather_logits(chain.gemvs[ChainGemv::kRouter], storage.work[ChainGemv::kGateUp].group, rank);
    prefetch_likely_expert(chain, rank / kWarpSize);
    return storage.has_ids.wait();
  }
  const bool is_cached = static_cast<bool>(chain.cache);
  if (chain.top_k.experts <= 128) {
    select_experts<128>(is_cached);
  } else if (chain.top_k.experts <= 256) {
    select_experts<256>(is_cached);
  } else {
    select_experts<Shape::kMaxExperts>(is_cached);
  }
  if (is_cached) serve_misses(chain);
  const int k = lane_index();
  if (k >= chain.gemvs[ChainGemv::kGateUp].n_tile_tasks.value) return;
  const WeightParts& down = chain.gemvs[ChainGemv::kDown].weights[0];
  storage.down_factors[k] = storage.scores[k] * ScaleAndBias(down, storage.ids[k], 0).scale;
}

}  // namespace switchglu::cuda::chain
