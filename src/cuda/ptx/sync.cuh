#pragma once

// Synchronization between kernels, between blocks, and between warps.

#include "cuda/ptx/warp.cuh"

namespace switchglu::cuda::ptx {

// Programmatic dependent launch (PDL)
//
// On Hopper, `Launcher` lets a kernel start before the previous one in its stream has finished.
// That hides the launch latency, and lets a GEMM load weights early. The whole protocol is this:
//
// 1. Every kernel has a thread that calls `pdl_wait`, which returns once the previous kernel has
//    finished and its writes are visible. So when a kernel has finished, all before it have too.
// 2. Before its `pdl_wait`, a thread writes no global memory. It reads only what no running kernel
//    can be writing: weights, a model step's uploaded inputs, what earlier steps left in the cache,
//    and what rule 3 allows. L2 prefetches are always safe, since other kernels' writes go through
//    that cache.
// 3. A kernel that triggers only after its wait vouches for everything before it, so the next
//    kernel may read that early. The sort and a call's first GEMV vouch for the routing in this
//    way, and `GemmParams::is_first` marks the GEMM that nobody has vouched to.
// 4. A kernel that triggers before its wait vouches for nothing. A model's small operators do
//    this, so that the next projection has its weights in shared memory before its input exists.
// 5. A GEMV that `shares_input` with the one before reads that input on its word, and passes the
//    word on with an early trigger. It waits only before it writes.
//
// Before Hopper these functions are empty, and the stream's order gives the same guarantees.

__device__ inline void pdl_wait() {
#if SWITCHGLU_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void pdl_trigger() {
#if SWITCHGLU_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void pdl_wait_and_trigger() {
  pdl_wait();
  pdl_trigger();
}

/// Reads a clock that all SMs share, and that runs on while a kernel is preempted.
__device__ inline std::uint64_t nanoseconds() {
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Counters between blocks. Whoever sees a count also sees what was written before it was raised.

__device__ inline void add_release(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline int load_acquire(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Words that other blocks write or read meanwhile. These bypass the L1 cache, and order nothing.

__device__ inline uint2 load_relaxed(const uint2* from) {
  uint2 words;
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(from));
  return words;
}

__device__ inline uint4 load_relaxed(const uint4* from) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

/// Stores 4 or 8 bytes.
template <class T>
__device__ void store_relaxed(T* to, T value) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to),
                 "r"(std::bit_cast<std::uint32_t>(value)));
  } else {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to),
                 "l"(std::bit_cast<std::uint64_t>(value)));
  }
}

// Named barriers. Each of the `threads` either waits there or only arrives.

__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Mbarriers, on which asynchronous copies can complete.

/// Lets TMA and WGMMA see what threads have put in shared memory.
__device__ inline void fence_proxy_async() {
#if SWITCHGLU_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

__device__ inline void mbarrier_init(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  fence_proxy_async();
}

__device__ inline void mbarrier_arrive(std::uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

/// Waits until the barrier's phase of that `parity` has completed.
__device__ inline void mbarrier_wait(std::uint32_t barrier, int parity) {
  int done;
  do {
    asm volatile(
        "{ .reg .pred p;\n"
#if SWITCHGLU_HOPPER
        "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;\n"
#endif
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (done == 0);
}

// Thread block clusters, which only Hopper launches.

/// Tells the cluster that this block has started, and has initialized its mbarriers.
__device__ inline void cluster_arrive() {
#if SWITCHGLU_HOPPER
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ inline void cluster_wait() {
#if SWITCHGLU_HOPPER
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

/// Stores in the shared memory of the cluster's block of that `rank`, and delivers 16 bytes to its
/// mbarrier. Both addresses are those of the same places in this block.
__device__ inline void store_in_cluster([[maybe_unused]] int rank,
                                        [[maybe_unused]] std::uint32_t to,
                                        [[maybe_unused]] float4 values,
                                        [[maybe_unused]] std::uint32_t barrier) {
#if SWITCHGLU_HOPPER
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
      "[barrier]; }" ::"r"(rank),
      "r"(to), "r"(barrier), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
#endif
}

}  // namespace switchglu::cuda::ptx
