#pragma once

// The cooperative groups that ops/backend.h describes, and a kernel for plain loops.

#include <algorithm>
#include <cstdint>

#include "core/common.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/runtime.h"

namespace switchglu::cuda {

template <class T, class Combine>
__device__ T warp_reduce(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ptx::kFullMask, value, distance));
  }
  return value;
}

template <class T>
__device__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T lower = __shfl_up_sync(ptx::kFullMask, value, distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

struct CooperativeWarp {
  static constexpr int kSize = kWarpSize;

  __device__ static int rank() { return lane_index(); }
  __device__ static unsigned max(unsigned value) {
    return __reduce_max_sync(ptx::kFullMask, value);
  }
  __device__ static bool is_first(bool flag) {
    return (__ballot_sync(ptx::kFullMask, flag) << (kSize - 1 - rank())) == 1U << (kSize - 1);
  }
  __device__ static float sum(float value) {
    return warp_reduce(value, [](float a, float b) { return a + b; });
  }
};

/// So many neighbouring lanes of a warp, which need not keep step with the others.
template <int kLanes>
struct CooperativeLanes {
  static constexpr int kSize = kLanes;

  __device__ static int rank() { return threadIdx.x % kSize; }
  __device__ static float sum(float value) {
    const unsigned lanes = ptx::kFullMask >> (kWarpSize - kSize) << (lane_index() - rank());
#pragma unroll
    for (int distance = 1; distance < kSize; distance *= 2)
      value += __shfl_xor_sync(lanes, value, distance);
    return value;
  }
};

/// `max` and `sum` also work in a block of fewer warps.
template <int kThreads>
struct CooperativeThreads {
  static constexpr int kSize = kThreads;

  __device__ static int rank() { return threadIdx.x; }
  __device__ static std::uint64_t max(std::uint64_t value) {
    return block_reduce(value, [](std::uint64_t a, std::uint64_t b) { return a < b ? b : a; });
  }
  __device__ static float sum(float value) {
    return block_reduce(value, [](float a, float b) { return a + b; });
  }
  template <class Integer>
  __device__ static Integer exclusive_sum(Integer value) {
    __shared__ Integer warps[kWarpSize];
    const Integer within = warp_inclusive_sum(value);
    if (lane_index() == kWarpSize - 1) warps[threadIdx.x / kWarpSize] = within;
    __syncthreads();
    const Integer earlier = lane_index() < threadIdx.x / kWarpSize ? warps[lane_index()] : 0;
    __syncthreads();
    return __reduce_add_sync(ptx::kFullMask, earlier) + within - value;
  }
  __device__ static void atomic_add(std::uint32_t& bin, std::uint32_t weight) {
    atomicAdd(&bin, weight);
  }
  __device__ static void atomic_add(std::uint64_t& count, std::uint64_t more) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&count), more);
  }
  __device__ static void sync() { __syncthreads(); }

 private:
  template <class T, class Combine>
  __device__ static T block_reduce(T value, const Combine& combine) {
    __shared__ T warps[kWarpSize];
    value = warp_reduce(value, combine);
    if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = lane_index() < blockDim.x / kWarpSize ? warps[lane_index()] : T{};
    __syncthreads();
    return warp_reduce(value, combine);
  }
};

using CooperativeBlock = CooperativeThreads<kWarpSize * kWarpSize>;

inline constexpr int kForEachThreads = 128;

template <class Task>
struct ForEach {
  Task task;
  std::int64_t count;
};

template <class Task>
__global__ void __launch_bounds__(kForEachThreads)
    for_each_kernel(const __grid_constant__ ForEach<Task> each) {
  const std::int64_t stride = std::int64_t{gridDim.x} * kForEachThreads;
  ptx::pdl_wait_and_trigger();
  for (std::int64_t i = blockIdx.x * kForEachThreads + threadIdx.x; i < each.count; i += stride) {
    each.task(i);
  }
}

/// Calls `task(i)` on the device for every i below `count`, which is not 0.
template <class Task>
void launch_for_each(const Launcher& launch, std::int64_t count, const Task& task) {
  constexpr std::int64_t kMaxBlocks = 1 << 20;
  const auto blocks = static_cast<int>(std::min(ceil_div(count, kForEachThreads), kMaxBlocks));
  launch(for_each_kernel<Task>, {{blocks}, {kForEachThreads}}, ForEach<Task>{task, count});
}

}  // namespace switchglu::cuda
