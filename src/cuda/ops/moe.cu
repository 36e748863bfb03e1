// The kernels around the experts' GEMMs: the sort, the quantizing of activations, the unfused
// path's activation, and the sum.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {

namespace {

// A counting sort of the pairs by expert, which also writes the swizzle groups. A block places one
// pair for each of its threads, after counting all the pairs itself, which is quicker than hearing
// from the other blocks. The order within an expert varies from run to run, but no result depends
// on a pair's place in its M-tile.

constexpr int kSortLoads = 8;  // of ids, in flight at once in a thread

// Two counts share a word, so that one atomic addition or one scan serves both.
static_assert(kMaxChunkPairs < 1 << 16);
__device__ unsigned join(int low, int high) { return low | high << 16; }
__device__ int low_of(unsigned both) { return both & 0xFFFF; }
__device__ int high_of(unsigned both) { return both >> 16; }

/// Splits an expert's pairs into as few M-tiles as will hold them, of about equal size.
__device__ void write_groups(const SortParams& sort, int expert, int first, int count,
                             int first_m_tile) {
  if (count == 0) return;
  const int m_tiles = ceil_div(count, sort.tile_m);
  const int size = min(round_up(ceil_div(count, m_tiles), GroupedWgmmaShape::kStepM), sort.tile_m);
#pragma unroll 1
  for (int m_tile = 0; m_tile < m_tiles; ++m_tile) {
    const int before = m_tile - m_tile % SwizzleGroup::kMaxMTiles;
    sort.sorted.groups[first_m_tile + m_tile] = {
        .expert = expert,
        .first = first + before * size,
        .count = min(count - before * size, SwizzleGroup::kMaxMTiles * size),
        .first_m_tile = static_cast<std::uint16_t>(first_m_tile + before),
        .m_tiles = static_cast<std::uint8_t>(min(m_tiles - before, SwizzleGroup::kMaxMTiles)),
        .tile_m = static_cast<std::uint8_t>(size)};
  }
}

/// Counts each expert's pairs, and those of them that earlier blocks place. Loads overlap only
/// where the ids' width is known, and a routing that is known to have no maps takes fewer
/// instructions.
template <int kThreads, bool kWideIds, bool kHasMaps>
__device__ void count_pairs(Routing routing, int mine, unsigned* bins) {
  routing.ids.wide = kWideIds;
  if (!kHasMaps) routing.expert_map = routing.slot_map = {};
  for (int first = threadIdx.x; first < routing.pairs(); first += kSortLoads * kThreads) {
    std::uint64_t ids[kSortLoads] = {};
    if (routing.ids.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kSortLoads; ++i) {
        ids[i] = routing.ids.at(min(first + i * kThreads, routing.pairs() - 1));
      }
    }
    int experts[kSortLoads];
#pragma unroll
    for (int i = 0; i < kSortLoads; ++i) experts[i] = routing.expert_of(ids[i]);
#pragma unroll
    for (int i = 0; i < kSortLoads; ++i) {
      const int pair = first + i * kThreads;
      if (pair < routing.pairs()) atomicAdd(&bins[experts[i] + 1], join(1, pair < mine));
    }
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ SortParams sort) {
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ unsigned bins[kMaxExperts + 1];  // expert + 1, so that pairs without one come first

  const Routing& routing = sort.routing;
  const int thread = threadIdx.x;
  const int bin_count = routing.experts + 1;
  for (int bin = thread; bin < bin_count; bin += kThreads) bins[bin] = 0;
  __syncthreads();
  ptx::pdl_wait_and_trigger();

  const int mine = blockIdx.x * kThreads + thread;
  const int my_expert = routing.expert(min(mine, routing.pairs() - 1));
  const float my_score = routing.score(min(mine, routing.pairs() - 1));
  const bool has_maps = routing.expert_map.size != 0 || routing.slot_map.size != 0;
  if (routing.ids.wide) {
    count_pairs<kThreads, true, true>(routing, mine, bins);
  } else if (has_maps) {
    count_pairs<kThreads, false, true>(routing, mine, bins);
  } else {
    count_pairs<kThreads, false, false>(routing, mine, bins);
  }
  for (int i = mine; i < sort.zero_bytes / 16; i += gridDim.x * kThreads) {
    static_cast<uint4*>(sort.zeros)[i] = {};
  }
  __syncthreads();

  // Turns each bin into the place of this block's first pair in it.
  unsigned so_far = 0;  // pairs and M-tiles
  for (int bin = thread; bin < round_up(bin_count, kThreads); bin += kThreads) {
    const unsigned counts = bin < bin_count ? bins[bin] : 0;
    const int count = low_of(counts);
    unsigned start = 0;
    unsigned total = 0;
    Scan(scan_storage).ExclusiveSum(join(count, ceil_div(count, sort.tile_m)), start, total);
    start += so_far;
    so_far += total;
    if (bin < bin_count) bins[bin] = low_of(start) + high_of(counts);
    if (blockIdx.x == 0) write_groups(sort, bin - 1, low_of(start), count, high_of(start));
    __syncthreads();
  }

  if (mine == 0) *sort.sorted.m_tile_count = high_of(so_far);
  if (mine < routing.pairs()) {
    const int place = atomicAdd(&bins[my_expert + 1], 1);
    sort.sorted.pairs[place] = {mine, my_expert == kNoId ? 0 : my_score};
  }
}

// Few threads start and synchronize sooner, and many count a long routing sooner.
constexpr int kFewThreads = 256;
constexpr int kManyThreads = 1024;

constexpr int kRowThreads = 128;

template <class X>
__global__ void __launch_bounds__(kRowThreads)
    activate_kernel(const __grid_constant__ ActivateParams params) {
  const unsigned at = 2 * (blockIdx.x * kRowThreads + threadIdx.x);
  const int row = at / params.stride;
  ptx::pdl_wait_and_trigger();
  float2 values{};
  if (row < params.rows) {
    values = activate(params.activation, *reinterpret_cast<const float2*>(params.gate + at),
                      *reinterpret_cast<const float2*>(params.up + at));
  }
  store_intermediate<X, 1>(params.intermediate, params.stride, row < params.rows ? row : -1,
                           at % params.stride, values);
}

constexpr int kFp8Threads = 512;
constexpr int kRunColumns = 16;

/// `blockDim.x` threads own a row. Each reads its few runs of 16 columns twice, from the L1 cache
/// the second time.
template <class X>
__global__ void __launch_bounds__(kFp8Threads)
    fp8_rows_kernel(const __grid_constant__ Fp8RowsParams params) {
  struct alignas(16) Run {
    Packed2<X> pairs[kRunColumns / 2];
  };
  __shared__ unsigned warp_maxima[kFp8Threads / kWarpSize];
  const int row = min(blockIdx.x * blockDim.y + threadIdx.y, params.rows - 1);
  const int runs = params.x.stride / kRunColumns;
  const auto load = [&, x = row_of<X>(params.x, row)](int run) {
    if (params.x.vectorized) return reinterpret_cast<const Run*>(x)[run];
    return load_unaligned<Run>(x + run * kRunColumns);
  };
  ptx::pdl_wait_and_trigger();

  // Compared as integers, NaN is the largest.
  unsigned both = 0;
#pragma unroll 2
  for (int run = threadIdx.x; run < runs; run += blockDim.x) {
    for (const Packed2<X> pair : load(run).pairs)
      both = __vmaxu2(both, pair.bits & in_both_halves(0x7FFF));
  }
  const int row_warps = blockDim.x / kWarpSize;
  unsigned* maxima = warp_maxima + threadIdx.y * row_warps;
  unsigned largest = __reduce_max_sync(ptx::kFullMask, max(both & 0xFFFF, both >> 16));
  if (row_warps > 1) {
    if (lane_index() == 0) maxima[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    largest = __reduce_max_sync(ptx::kFullMask, maxima[min(lane_index(), row_warps - 1)]);
  }
  if (blockIdx.x * blockDim.y + threadIdx.y != row) return;

  // This is the least exponent that brings the row within E4M3's 1.75 * 2^8.
  const std::uint32_t bits = bits_of(to_float(X{static_cast<std::uint16_t>(largest)}));
  const int exponent =
      max(static_cast<int>((min(bits, kInfinityBits) + 0x1FFFFF) >> 23) - 127 - 8, -100);
  const float factor = bits < kInfinityBits ? exp2_of(-exponent) : float_from_bits(kNanBits);
  if (threadIdx.x == 0) params.exponents[row] = exponent;
  auto* y = reinterpret_cast<uint4*>(params.y) + std::int64_t{row} * runs;
#pragma unroll 2
  for (int run = threadIdx.x; run < runs; run += blockDim.x) {
    const Run values = load(run);
    const auto scaled = [&](int i) {
      const float2 pair = values.pairs[i].floats();
      return pack2<Float16>(pair.x * factor, pair.y * factor).bits;
    };
    const auto word = [&](int i) {
      return __byte_perm(ptx::e4m3x4(scaled(i), scaled(i + 4)), 0,
                         params.interleaves ? 0x3120 : 0x3210);
    };
    y[run] = {word(0), word(1), word(2), word(3)};
  }
}

/// A thread owns 16 bytes of each of a token's rows.
template <class Row, class X>
__global__ void __launch_bounds__(kRowThreads)
    sum_kernel(const __grid_constant__ SumParams params) {
  constexpr int kPairs = 8 / sizeof(Row);
  constexpr int kLoads = 8;
  struct alignas(16) Chunk {
    Packed2<Row> pairs[kPairs];
  };
  struct alignas(kPairs * sizeof(Packed2<X>)) Result {
    Packed2<X> pairs[kPairs];
  };

  const int token = blockIdx.y;
  const int column = 2 * kPairs * (blockIdx.x * kRowThreads + threadIdx.x);
  ptx::pdl_wait_and_trigger();
  int largest = 0;  // of one row's exponents
  if (const int slot = lane_index(); kHasExponents<Row> && slot < params.top_k) {
    largest = params.rows.largest[token * params.top_k + slot];
  }

  float2 sums[kPairs] = {};
  for (int first = 0; first < params.top_k; first += kLoads) {
    Chunk chunks[kLoads] = {};
    int exponents[kLoads] = {};
    const auto for_each_row = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const unsigned at = (token * params.top_k + first + i) * params.stride + column;
        if (first + i < params.top_k && column < params.stride) load(i, at);
      }
    };
    for_each_row([&](int i, unsigned at) {
      chunks[i] = static_cast<const Chunk*>(params.rows.data)[at / (2 * kPairs)];
    });
    if (kHasExponents<Row> && __any_sync(ptx::kFullMask, largest != 0)) {
      for_each_row([&](int i, unsigned at) { exponents[i] = params.rows.exponents[at / kTileN]; });
    }
#pragma unroll
    for (int i = 0; i < kLoads * kPairs; ++i) {
      const float row_scale = exp2_of(exponents[i / kPairs]);
      const float2 term = chunks[i / kPairs].pairs[i % kPairs].floats();
      float2& sum = sums[i % kPairs];
      sum = {fmaf(row_scale, term.x, sum.x), fmaf(row_scale, term.y, sum.y)};
    }
  }

  X* out = static_cast<X*>(params.y) + std::int64_t{token} * params.columns + column;
  if (is_aligned(out, alignof(Result)) && column + 2 * kPairs <= params.columns) {
    Result result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) result.pairs[i] = pack2<X>(sums[i].x, sums[i].y);
    *reinterpret_cast<Result*>(out) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPairs; ++i)
    store<X>(params.y, params.columns, token, column + 2 * i, sums[i]);
}

KernelFn<ActivateParams> activate_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return activate_kernel<X>; });
}

KernelFn<SumParams> sum_kernel_for(DType row_type, DType dtype) {
  return visit_float(dtype, [&]<class X>(X) {
    if (row_type == DType::kBFloat16) return sum_kernel<BFloat16, X>;
    return row_type == dtype ? sum_kernel<X, X> : sum_kernel<float, X>;
  });
}

}  // namespace

void launch_sort(const Launcher& launch, const SortParams& sort) {
  constexpr int kZeroBytes = 32 << 10;  // that are worth a block
  const int pairs = sort.routing.pairs();
  const bool few = pairs <= kFewThreads * kSortLoads;
  const int threads = few ? kFewThreads : kManyThreads;
  const int clearers = std::min(sort.zero_bytes / kZeroBytes, launch.gpu.sm_count);
  launch(few ? sort_kernel<kFewThreads> : sort_kernel<kManyThreads>,
         {{std::max(ceil_div(pairs, threads), clearers)}, {threads}}, sort);
}

void launch_fp8_rows(const Launcher& launch, const Fp8RowsParams& params, DType dtype) {
  constexpr int kThreadRuns = 2;
  const int row_threads = std::min(
      round_up(ceil_div(params.x.stride, kThreadRuns * kRunColumns), kWarpSize), kFp8Threads);
  const int block_rows = std::max(kFp8Threads / 2 / row_threads, 1);
  launch(dtype == DType::kBFloat16 ? fp8_rows_kernel<BFloat16> : fp8_rows_kernel<Float16>,
         {{ceil_div(params.rows, block_rows)}, {row_threads, block_rows}}, params);
}

void launch_activate(const Launcher& launch, const ActivateParams& activate, DType dtype) {
  launch(activate_kernel_for(dtype),
         {{ceil_div(activate.rows * activate.stride / 2, kRowThreads)}, {kRowThreads}}, activate);
}

void launch_sum(const Launcher& launch, const SumParams& sum, DType dtype) {
  const int row_threads = sum.stride * static_cast<int>(size_of(sum.row_type)) / 16;
  const int row_blocks = ceil_div(row_threads, kRowThreads);
  // A few blocks would all gather on the first SMs that have room. Shared memory that
  // they never use spreads them.
  constexpr int kFew = 6;
  const bool few = row_blocks * sum.tokens <= kFew * launch.gpu.sm_count;
  launch(sum_kernel_for(sum.row_type, dtype),
         {{row_blocks, sum.tokens}, {kRowThreads}, few ? launch.gpu.shared_bytes / kFew : 0}, sum);
}

void prepare_moe(const Gpu& gpu) {
  prepare(sort_kernel<kFewThreads>, gpu);
  prepare(sort_kernel<kManyThreads>, gpu);
  for (const DType dtype : kFloatTypes) {
    prepare(activate_kernel_for(dtype), gpu);
    prepare(sum_kernel_for(DType::kFloat32, dtype), gpu);
    prepare(sum_kernel_for(DType::kBFloat16, dtype), gpu);
    prepare(sum_kernel_for(dtype, dtype), gpu);
  }
  prepare(fp8_rows_kernel<BFloat16>, gpu);
  prepare(fp8_rows_kernel<Float16>, gpu);
}

}  // namespace switchglu::cuda
