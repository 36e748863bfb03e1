#pragma once

// Copies from global to shared memory, by `cp.async` or TMA, and from there to MMA fragments.

#include "cuda/ptx/sync.cuh"

namespace switchglu::cuda::ptx {

#define SWITCHGLU_CUDA_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// The destination of a bulk copy. sm_120 turns a copy to `shared::cluster` into a call to the
// driver, but CUDA before 12.8 knows no other spelling.
#if SWITCHGLU_CUDA_VERSION >= 1208
#define SWITCHGLU_BULK_DESTINATION "shared::cta"
#else
#define SWITCHGLU_BULK_DESTINATION "shared::cluster"
#endif

/// Copies 16 bytes if they `exist`, and otherwise writes zeros without reading.
__device__ inline void cp_async_16(std::uint32_t to, const void* from, bool exist = true) {
  asm volatile(
      "{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(static_cast<int>(exist))
      : "memory");
}

/// Does the same with data that is read once, and so is the first to leave the L2 cache. The ptxas
/// of CUDA 12 and of 13.1 to 13.3 is known to miscompile such a copy, so there it has no policy.
__device__ inline void cp_async_16_once(std::uint32_t to, const void* from, bool exist) {
#if SWITCHGLU_CUDA_VERSION == 1300 || SWITCHGLU_CUDA_VERSION >= 1304
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred p; setp.eq.s32 p, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(exist)), "l"(policy)
      : "memory");
#else
  cp_async_16(to, from, exist);
#endif
}

__device__ inline void cp_async_4(std::uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Arrives once this thread's `cp_async_16` calls have landed.
__device__ inline void cp_async_mbarrier_arrive(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Holds the barrier, without arriving, until this thread's `cp_async_16` calls have landed.
__device__ inline void cp_async_mbarrier_track(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Closes a group of copies, which may be empty.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but the last `pending` groups, which are at most `kMax`.
template <int kMax>
__device__ __forceinline__ void cp_async_wait(int pending = kMax) {
  if constexpr (kMax > 0) {
    if (pending < kMax) return cp_async_wait<kMax - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMax) : "memory");
}

/// Arrives, and holds the barrier until `bytes` have been delivered to it. It needs Hopper.
__device__ inline void mbarrier_arrive_expect_tx([[maybe_unused]] std::uint32_t barrier,
                                                 [[maybe_unused]] int bytes) {
#if SWITCHGLU_HOPPER
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
#endif
}

#if SWITCHGLU_HOPPER
/// Returns true in one lane of a whole warp.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Starts a 1-D TMA copy. Unless other blocks will read the data too, it is the first to leave the
/// L2 cache.
__device__ inline void tma_load(std::uint32_t to, const void* from, int bytes,
                                std::uint32_t barrier, bool is_reused) {
  std::uint64_t once, shared;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(shared));
  const std::uint64_t policy = is_reused ? shared : once;
  asm volatile("cp.async.bulk." SWITCHGLU_BULK_DESTINATION
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}
#endif

/// Prefetches a multiple of 16 bytes to the L2 cache, on Hopper. A whole warp calls this.
__device__ inline void prefetch_l2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if SWITCHGLU_HOPPER
  if (elect_one())
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/// Prefetches one thread's line of 128 bytes to the L2 cache.
__device__ inline void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/// Loads `kCount` 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of matrix m's row
/// r.
template <int kCount, class Word>
__device__ inline void ldmatrix(Word* to, std::uint32_t row) {
  if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0].bits), "=r"(to[1].bits)
                 : "r"(row)
                 : "memory");
  } else {
    static_assert(kCount == 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0].bits), "=r"(to[1].bits), "=r"(to[2].bits), "=r"(to[3].bits)
                 : "r"(row)
                 : "memory");
  }
}

/// Loads four such matrices, each transposed.
template <class Word>
__device__ inline void ldmatrix_trans(Word* to, std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0].bits), "=r"(to[1].bits), "=r"(to[2].bits), "=r"(to[3].bits)
               : "r"(row)
               : "memory");
}

}  // namespace switchglu::cuda::ptx
