#pragma once

// A thread's place, and values that are the same in a whole warp.

#include <cstdint>

#include "cuda/layout.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {

__device__ inline int uniform(int value) { return static_cast<int>(ptx::uniform(value)); }
template <class T>
__device__ T* uniform(T* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return reinterpret_cast<T*>(__shfl_sync(ptx::kWholeWarp, address, 0));
}
__device__ inline int warp_index() { return ptx::uniform(threadIdx.x / kWarpSize); }
__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

}  // namespace switchglu::cuda
