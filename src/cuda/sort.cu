// A counting sort of pairs by expert, and the table of jobs. A block places one pair for each of
// its threads, after counting all the pairs itself, which is quicker than hearing from the other
// blocks. The order within an expert varies from run to run; no result depends on a pair's place in
// its job.

#include <cub/block/block_scan.cuh>

#include "cuda/passes.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 1024;

// Two counts share a word, so that one atomic addition or one scan serves both.
static_assert(kMaxChunkPairs < 1 << 16);
__device__ unsigned join(int low, int high) { return low | high << 16; }
__device__ int low_of(unsigned both) { return both & 0xFFFF; }
__device__ int high_of(unsigned both) { return both >> 16; }

/// Splits an expert's pairs into as few jobs as will hold them, of about equal size.
__device__ void write_jobs(Job* jobs, int expert, int first, int count, int job_tokens) {
  if (count == 0) return;
  const int even_share = ceil_div(count, ceil_div(count, job_tokens));
  const int size = min(round_up(even_share, kPrefillGranule), job_tokens);
  for (int done = 0; done < count; done += size) {
    *jobs++ = {expert, first + done, min(count - done, size)};
  }
}

/// Counts each expert's pairs, and those of them that earlier blocks place. With the ids' width
/// known, several loads are in flight at once.
template <bool kWideIds>
__device__ void count_pairs(Routing routing, int mine, unsigned* bins) {
  constexpr int kLoads = 8;
  routing.wide_ids = kWideIds;
  int pair = threadIdx.x;
  for (; pair + (kLoads - 1) * kThreads < routing.pairs(); pair += kLoads * kThreads) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) experts[i] = routing.expert(pair + i * kThreads);
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      atomicAdd(&bins[experts[i] + 1], join(1, pair + i * kThreads < mine));
  }
  for (; pair < routing.pairs(); pair += kThreads) {
    atomicAdd(&bins[routing.expert(pair) + 1], join(1, pair < mine));
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sort sort) {
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ unsigned bins[kMaxExperts + 1];  // expert + 1, so that pairs without one come first

  const Routing& routing = sort.routing;
  const Schedule& schedule = sort.schedule;
  const int thread = threadIdx.x;
  const int bin_count = routing.experts + 1;
  for (int bin = thread; bin < bin_count; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  ptx::await_previous_kernel();

  const int mine = blockIdx.x * kThreads + thread;
  for (int i = mine; i < sort.counter_count; i += gridDim.x * kThreads) sort.counters[i] = 0;
  if (routing.wide_ids) {
    count_pairs<true>(routing, mine, bins);
  } else {
    count_pairs<false>(routing, mine, bins);
  }
  const int my_expert = routing.expert(min(mine, routing.pairs() - 1));
  __syncthreads();

  // Turns each bin into the place of this block's first pair in it.
  unsigned so_far = 0;  // pairs and jobs
  for (int bin = thread; bin < round_up(bin_count, kThreads); bin += kThreads) {
    const unsigned counts = bin < bin_count ? bins[bin] : 0;
    const int count = low_of(counts);
    unsigned start = 0;
    unsigned total = 0;
    Scan(scan_storage).ExclusiveSum(join(count, ceil_div(count, sort.job_tokens)), start, total);
    start += so_far;
    so_far += total;
    if (bin < bin_count) bins[bin] = low_of(start) + high_of(counts);
    if (blockIdx.x == 0) {
      write_jobs(schedule.jobs + high_of(start), bin - 1, low_of(start), count, sort.job_tokens);
    }
    __syncthreads();
  }

  if (mine == 0) *schedule.job_count = high_of(so_far);
  if (mine >= routing.pairs()) return;
  const int place = atomicAdd(&bins[my_expert + 1], 1);
  schedule.pairs[place] = mine;
  schedule.places[mine] = place;
}

}  // namespace

void launch_sort(const Launcher& launch, const Sort& sort) {
  launch(sort_kernel, {ceil_div<unsigned>(sort.routing.pairs(), kThreads), kThreads}, sort);
}

void prepare_sort(const Gpu& gpu) { prepare(sort_kernel, gpu); }

}  // namespace switchglu::cuda
