// A counting sort of pairs by expert, and the table of jobs, in one block. The order within an
// expert varies from run to run; no result depends on a pair's place in its job.

#include <cub/block/block_scan.cuh>

#include "cuda/passes.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sort sort) {
  // The scan carries a count of pairs in the low half of a word, and one of jobs in the high half.
  static_assert(kMaxChunkPairs < 1 << 16);
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int bins[kMaxExperts + 1];  // expert + 1, so that pairs without one come first

  const Routing& routing = sort.routing;
  const int thread = threadIdx.x;
  const int bin_count = routing.experts + 1;
  for (int bin = thread; bin < bin_count; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  ptx::await_previous_kernel();
#pragma unroll 4
  for (int pair = thread; pair < routing.pairs(); pair += kThreads) {
    atomicAdd(&bins[routing.expert(pair) + 1], 1);
  }
  __syncthreads();

  unsigned before = 0;
  for (int first_bin = 0; first_bin < bin_count; first_bin += kThreads) {
    const int bin = first_bin + thread;
    const int count = bin < bin_count ? bins[bin] : 0;
    unsigned start = 0;
    unsigned total = 0;
    Scan(scan_storage).ExclusiveSum(count | ceil_div(count, sort.job_tokens) << 16, start, total);
    start += before;
    before += total;
    const int first = start & 0xFFFF;
    Job* job = sort.schedule.jobs + (start >> 16);
    for (int done = 0; done < count; done += sort.job_tokens) {
      *job++ = {bin - 1, first + done, min(count - done, sort.job_tokens)};
    }
    if (bin < bin_count) bins[bin] = first;
    __syncthreads();
  }

  for (int job = (before >> 16) + thread; job < sort.job_slots; job += kThreads) {
    sort.schedule.jobs[job] = {};
  }
#pragma unroll 4
  for (int pair = thread; pair < routing.pairs(); pair += kThreads) {
    sort.schedule.pairs[atomicAdd(&bins[routing.expert(pair) + 1], 1)] = pair;
  }
}

}  // namespace

void launch_sort(const Launcher& launch, const Sort& sort) {
  launch(sort_kernel, {1, kThreads}, sort);
}

void prepare_sort(const Gpu& gpu) { prepare(sort_kernel, gpu); }

}  // namespace switchglu::cuda
