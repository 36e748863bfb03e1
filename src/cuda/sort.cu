// A counting sort of pairs by expert, and the table of bands. A block places one pair for each of
// its threads, after counting all the pairs itself, which is quicker than hearing from the other
// blocks. The order within an expert varies from run to run; no result depends on a pair's place in
// its job.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/passes.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {
namespace {

constexpr int kLoads = 8;  // of ids, in flight at once in a thread

// Two counts share a word, so that one atomic addition or one scan serves both.
static_assert(kMaxChunkPairs < 1 << 16);
__device__ unsigned join(int low, int high) { return low | high << 16; }
__device__ int low_of(unsigned both) { return both & 0xFFFF; }
__device__ int high_of(unsigned both) { return both >> 16; }

/// Splits an expert's pairs into as few jobs as will hold them, of about equal size.
__device__ void write_bands(const Sort& sort, int expert, int first, int count, int first_job) {
  if (count == 0) return;
  const int jobs = ceil_div(count, sort.job_tokens);
  const int size = min(round_up(ceil_div(count, jobs), kPrefillGranule), sort.job_tokens);
#pragma unroll 1
  for (int job = 0; job < jobs; ++job) {
    const int before = job - job % kBandJobs;
    sort.schedule.bands[first_job + job] = {
        .expert = expert,
        .first = first + before * size,
        .count = min(count - before * size, kBandJobs * size),
        .first_job = static_cast<std::uint16_t>(first_job + before),
        .jobs = static_cast<std::uint8_t>(min(jobs - before, kBandJobs)),
        .job_tokens = static_cast<std::uint8_t>(size)};
  }
}

/// Counts each expert's pairs, and those of them that earlier blocks place. Loads overlap only
/// where the ids' width is known.
template <int kThreads, bool kWideIds>
__device__ void count_pairs(Routing routing, int mine, unsigned* bins) {
  routing.ids.wide = kWideIds;
  for (int first = threadIdx.x; first < routing.pairs(); first += kLoads * kThreads) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      experts[i] = routing.expert(min(first + i * kThreads, routing.pairs() - 1));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int pair = first + i * kThreads;
      if (pair < routing.pairs()) atomicAdd(&bins[experts[i] + 1], join(1, pair < mine));
    }
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sort sort) {
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ unsigned bins[kMaxExperts + 1];  // expert + 1, so that pairs without one come first

  const Routing& routing = sort.routing;
  const int thread = threadIdx.x;
  const int bin_count = routing.experts + 1;
  for (int bin = thread; bin < bin_count; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  ptx::await_previous_kernel();

  const int mine = blockIdx.x * kThreads + thread;
  const int my_expert = routing.expert(min(mine, routing.pairs() - 1));
  const float my_score = routing.score(min(mine, routing.pairs() - 1));
  if (routing.ids.wide) {
    count_pairs<kThreads, true>(routing, mine, bins);
  } else {
    count_pairs<kThreads, false>(routing, mine, bins);
  }
  for (int i = mine; i < sort.zero_bytes / 16; i += gridDim.x * kThreads) {
    static_cast<uint4*>(sort.zeros)[i] = {};
  }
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
    if (blockIdx.x == 0) write_bands(sort, bin - 1, low_of(start), count, high_of(start));
    __syncthreads();
  }

  if (mine == 0) *sort.schedule.job_count = high_of(so_far);
  if (mine < routing.pairs()) {
    const int place = atomicAdd(&bins[my_expert + 1], 1);
    sort.schedule.pairs[place] = {mine, my_expert == Routing::kNoExpert ? 0 : my_score};
  }
}

// Few threads start and meet sooner; many count a long routing sooner.
constexpr int kFewThreads = 256;
constexpr int kManyThreads = 1024;

}  // namespace

void launch_sort(const Launcher& launch, const Sort& sort) {
  constexpr int kZeroBytes = 32 << 10;  // that are worth a block
  const int pairs = sort.routing.pairs();
  const bool few = pairs <= kFewThreads * kLoads;
  const int threads = few ? kFewThreads : kManyThreads;
  const int clearers = std::min(sort.zero_bytes / kZeroBytes, launch.gpu.multiprocessors);
  launch(few ? sort_kernel<kFewThreads> : sort_kernel<kManyThreads>,
         {dim3(std::max(ceil_div(pairs, threads), clearers)), dim3(threads)}, sort);
}

void prepare_sort(const Gpu& gpu) {
  prepare(sort_kernel<kFewThreads>, gpu);
  prepare(sort_kernel<kManyThreads>, gpu);
}

}  // namespace switchglu::cuda
