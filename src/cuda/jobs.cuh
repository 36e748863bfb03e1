#pragma once

// How a block of the stream kernel finds its job: up to `job_tokens` pairs that share an expert.

#include "cuda/product.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {

/// A few pairs need no sort. There is a row of blocks for each, and the pair that comes first in
/// its job takes the job on. Every warp works this out for itself.
__device__ inline Job scan_for_job(const Routing& routing, int job_tokens, int* pairs) {
  constexpr int kRounds = kStreamScanPairs / kWarpSize;
  constexpr int kNoPair = Routing::kNoExpert - 1;
  const int lane = threadIdx.x % kWarpSize;
  const int leader = blockIdx.y;
  const int expert = routing.expert(leader);
  int experts[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int pair = round * kWarpSize + lane;
    experts[round] = pair < routing.pairs() ? routing.expert(pair) : kNoPair;
  }

  int earlier = 0;
  int count = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int pair = round * kWarpSize + lane;
    const bool matches = experts[round] == expert;
    earlier += __popc(__ballot_sync(ptx::kWholeWarp, matches && pair < leader));
    const unsigned followers = __ballot_sync(ptx::kWholeWarp, matches && pair >= leader);
    const int place = count + __popc(followers & ((1U << lane) - 1));
    if (matches && pair >= leader && place < job_tokens && threadIdx.x < kWarpSize) {
      pairs[place] = pair;
    }
    count += __popc(followers);
  }
  return {expert, 0, earlier % job_tokens == 0 ? min(count, job_tokens) : 0};
}

/// A count of 0 means that the block has nothing to do. Once the block has synchronised, `pairs`
/// holds the job's.
__device__ inline Job find_job(const Product& product, int* pairs) {
  const Schedule& schedule = product.schedule;
  if (schedule.jobs == nullptr)
    return scan_for_job(product.routing, product.tiling.job_tokens, pairs);
  const Job job = schedule.jobs[blockIdx.y];
  if (static_cast<int>(threadIdx.x) < job.count) {
    pairs[threadIdx.x] = schedule.pairs[job.first + threadIdx.x];
  }
  return job;
}

}  // namespace switchglu::cuda
