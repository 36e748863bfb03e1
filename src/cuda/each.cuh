#pragma once

// A kernel for work that needs no more structure than a loop.

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "cuda/ptx.cuh"
#include "cuda/runtime.h"

namespace switchglu::cuda {

inline constexpr int kEachThreads = 128;

template <class Task>
struct Each {
  Task task;
  std::int64_t count;
};

template <class Task>
__global__ void __launch_bounds__(kEachThreads)
    each_kernel(const __grid_constant__ Each<Task> each) {
  const std::int64_t stride = std::int64_t{gridDim.x} * kEachThreads;
  ptx::await_previous_kernel();
  for (std::int64_t i = blockIdx.x * kEachThreads + threadIdx.x; i < each.count; i += stride) {
    each.task(i);
  }
}

/// Calls `task(i)` on the device for every i below `count`, which is not 0.
template <class Task>
void launch_each(const Launcher& launch, std::int64_t count, const Task& task) {
  constexpr std::int64_t kMostBlocks = 1 << 20;
  const auto blocks = static_cast<unsigned>(std::min(ceil_div(count, kEachThreads), kMostBlocks));
  launch(each_kernel<Task>, {blocks, kEachThreads}, Each<Task>{task, count});
}

}  // namespace switchglu::cuda
