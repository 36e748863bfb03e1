#pragma once

// A chain's epilogue warps, which add the consumers' sums and hand on each GEMV's result.

#include "cuda/chain/results.cuh"
#include "cuda/chain/routing.cuh"
#include "cuda/chain/streams.cuh"

namespace switchglu::cuda::chain {

__device__ inline unsigned epilogue_rank() {
  return fresh_thread_index() - Shape::kConsumerThreads;
}

/// Works out 1 / rms of so many rows, from the sums of their squares. A warp takes one at a time.
__device__ inline void find_scales(float* scales, const float* squares, int rows, int columns,
                                   float epsilon) {
  const int runs = static_cast<unsigned>(columns) / kTileN;
  const float inverse = __fdividef(1, columns);
#pragma unroll 1
  for (int row = epilogue_rank() / kWarpSize; row < rows; row += Shape::kEpilogueWarps) {
    const float sum = gather_sum(squares + row * runs, runs);
    if (lane_index() == 0) scales[row] = rsqrtf(fmaf(sum, inverse, epsilon));
  }
}

/// `phase` has the parity of the GEMV's position in the order of running.
template <class Result>
__device__ __forceinline__ void finish_gemv(const ChainParams& chain, int index, int phase) {
  const unsigned rank = epilogue_rank();
  const ChainGemv& gemv = chain.gemvs[index];
  const BlockWork work = storage.work[index];
  const int results = work.tasks * gemv.task_tokens.value;
  const auto result = [&](int first) SWITCHGLU_INLINE_LAMBDA {
    return Result(
        chain, gemv,
        ResultPlace(chain, gemv, work, first + rank / kResultThreads, rank % kResultThreads));
  };
  const Result first_result = result(0);
  if (gemv.squares != nullptr)
    find_scales(storage.input_scales, gemv.squares, chain.tokens, gemv.layout.k, gemv.epsilon);
  storage.has_sums.arrive_and_wait(phase);
  if (rank / kWarpSize * (kWarpSize / kResultThreads) < results) first_result.finish();
  constexpr int kAtOnce = Shape::kEpilogueThreads / kResultThreads;
#pragma unroll 1
  for (int first = kAtOnce; first < results; first += kAtOnce) result(first).finish();
}

/// A hyper-connection adds two GEMVs, so every other GEMV's position has the parity of its index.
template <class Result>
__device__ __forceinline__ void finish_gemv(const ChainParams& chain, int index) {
  finish_gemv<Result>(chain, index, index);
}

/// Finishes the output projection or down, and the hyper-connection that follows it.
template <int kIndex>
__device__ __forceinline__ void finish_in_streams(const ChainParams& chain) {
  if (const unsigned stream = epilogue_rank(); kIndex == ChainGemv::kOutput && stream < kStreams)
    storage.injections[stream] = chain.injections[stream];
  finish_gemv<InjectedResult>(chain, kIndex);

  const int reduce =
      chain.order[kIndex == ChainGemv::kOutput ? kIndex + 1 : kIndex + 3];  // It runs next.
  const DeferredNorm& norm = chain.gemvs[kIndex].norm;
  storage.has_input.arrive();
  find_scales(storage.stream_scales, norm.squares, kStreams, norm.columns, norm.epsilon);
  finish_gemv<StoredResult<float>>(chain, reduce, kIndex + 1);

  activate_low_rank(chain, chain.gemvs[reduce], chain.gemvs[reduce + 1], epilogue_rank());
  storage.has_input.arrive();
  finish_gemv<MixedResult>(chain, reduce + 1, kIndex + 2);
}

template <bool kHasStreams, int kIndex>
__device__ __forceinline__ void finish_connection(const ChainParams& chain) {
  if constexpr (kHasStreams) {
    finish_in_streams<kIndex>(chain);
  } else {
    finish_gemv<NormResult>(chain, kIndex);
  }
}

template <bool kHasStreams>
__device__ __forceinline__ void finish_gemvs(const ChainParams& chain) {
  const int rank = threadIdx.x - Shape::kConsumerThreads;
  if (chain.cache) load_slot_map(chain, rank);
  ptx::pdl_wait();
  storage.has_input.arrive();
  finish_connection<kHasStreams, ChainGemv::kOutput>(chain);
  storage.has_input.arrive();
  finish_gemv<StoredResult<float>>(chain, ChainGemv::kRouter);
  storage.has_input.arrive();
  route(chain, rank);
  finish_gemv<ActivatedResult>(chain, ChainGemv::kGateUp);
  const bool has_norm = chain.inputs_end > ChainGemv::kInput;
  if (has_norm) {
    storage.has_input.arrive();
    finish_connection<kHasStreams, ChainGemv::kDown>(chain);
  }
#pragma unroll 1
  for (int i = has_norm ? ChainGemv::kInput : ChainGemv::kDown; i < chain.inputs_end; ++i) {
    storage.has_input.arrive();
    finish_gemv<StoredResult<X>>(chain, i);
  }
}

}  // namespace switchglu::cuda::chain
