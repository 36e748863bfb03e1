#pragma once

// The teams for the definitions that the devices share. Every lane gets each result.

#include <cstdint>

#include "cuda/warp.cuh"

namespace switchglu::cuda {

template <class T, class Combine>
__device__ T across_warp(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ptx::kWholeWarp, value, distance));
  }
  return value;
}

struct Warp {
  static constexpr int kLanes = kWarpSize;

  __device__ static int lane() { return lane_index(); }
  __device__ static unsigned max(unsigned value) {
    return __reduce_max_sync(ptx::kWholeWarp, value);
  }
  __device__ static bool is_first(bool flag) {
    return (__ballot_sync(ptx::kWholeWarp, flag) << (kLanes - 1 - lane())) == 1U << (kLanes - 1);
  }
  __device__ static float sum(float value) {
    return across_warp(value, [](float a, float b) { return a + b; });
  }
};

/// `max` and `sum` also work in a block of fewer warps.
struct WholeBlock {
  static constexpr int kLanes = kWarpSize * kWarpSize;

  __device__ static int lane() { return threadIdx.x; }
  __device__ static std::uint64_t max(std::uint64_t value) {
    return across_block(value, [](std::uint64_t a, std::uint64_t b) { return a < b ? b : a; });
  }
  __device__ static float sum(float value) {
    return across_block(value, [](float a, float b) { return a + b; });
  }
  __device__ static void add(std::uint32_t& bin, std::uint32_t weight) { atomicAdd(&bin, weight); }
  __device__ static void meet() { __syncthreads(); }

 private:
  template <class T, class Combine>
  __device__ static T across_block(T value, const Combine& combine) {
    __shared__ T warps[kWarpSize];
    value = across_warp(value, combine);
    if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = lane_index() < blockDim.x / kWarpSize ? warps[lane_index()] : T{};
    __syncthreads();
    return across_warp(value, combine);
  }
};

}  // namespace switchglu::cuda
