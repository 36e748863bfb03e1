#pragma once

// A cooperative group whose first thread talks to the host. See ops/handoff.h.

#include <cuda/atomic>

#include "cuda/ops/groups.cuh"

namespace switchglu::cuda {

/// `Group` is a warp or a block. A block has at most one such group.
template <class Group>
struct Polling : Group {
  __device__ static void sync() { Group::kSize == kWarpSize ? __syncwarp() : __syncthreads(); }

  __device__ static void publish(std::uint32_t& flag, std::uint32_t value) {
    __threadfence_system();
    sync();
    if (Group::rank() == 0) Flag(flag).store(value, ::cuda::memory_order_release);
  }

  template <class IsReady>
  __device__ static std::uint32_t await(std::uint32_t& flag, const IsReady& is_ready,
                                        float seconds) {
    __shared__ std::uint32_t seen;
    if (Group::rank() == 0) {
      const std::uint64_t deadline =
          ptx::nanoseconds() + static_cast<std::uint64_t>(1e9F * seconds);
      // The pause spares the link, and a laptop's power budget.
      for (bool is_late = false; !is_late; __nanosleep(200)) {
        is_late = ptx::nanoseconds() >= deadline;
        seen = Flag(flag).load(::cuda::memory_order_acquire);
        if (is_ready(seen)) break;
      }
    }
    sync();
    return seen;
  }

 private:
  using Flag = ::cuda::atomic_ref<std::uint32_t, ::cuda::thread_scope_system>;
};

}  // namespace switchglu::cuda
