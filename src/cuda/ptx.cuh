#pragma once

// One wrapper for each instruction that CUDA C++ does not spell. Shared memory is named by its
// 32-bit address.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <numbers>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define SWITCHGLU_HOPPER 1
#else
#define SWITCHGLU_HOPPER 0
#endif

// The destination of a bulk copy. sm_120 turns a copy to `shared::cluster` into a call to the
// driver, but CUDA before 12.8 knows no other spelling.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define SWITCHGLU_BULK_DESTINATION "shared::cta"
#else
#define SWITCHGLU_BULK_DESTINATION "shared::cluster"
#endif

/// For a lambda, as `__forceinline__` is for a function.
#define SWITCHGLU_INLINED __attribute__((always_inline))

namespace switchglu::cuda::ptx {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ T* shared(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Tells the compiler that `value` is the same in every lane, and stops it from computing the value
/// anew at each use.
__device__ inline std::uint32_t uniform(std::uint32_t value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// A kernel may start before the stream's previous one has finished, and at least one of its threads
// waits for that. Until then it reads only what is constant during a call, or what an earlier
// kernel has waited for before letting the next one start.

__device__ inline void wait_for_previous_kernel() {
#if SWITCHGLU_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void start_next_kernel() {
#if SWITCHGLU_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
  wait_for_previous_kernel();
  start_next_kernel();
}

/// Holds a value in registers, where the compiler would rather load it again at each use.
__device__ inline void keep(unsigned& value) { asm volatile("" : "+r"(value)); }
__device__ inline void keep(std::byte*& value) { asm volatile("" : "+l"(value)); }

/// Stores 4 or 8 bytes in global memory, without a branch.
template <class T>
__device__ void store_if(bool wanted, T* to, T value) {
  if constexpr (sizeof(T) == 4) {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "r"(std::bit_cast<std::uint32_t>(value)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.b64 [%1], %2; }" ::"r"(+wanted),
        "l"(to), "l"(std::bit_cast<std::uint64_t>(value)));
  }
}

/// (value & mask) | ones, in one instruction.
__device__ inline std::uint32_t and_or(std::uint32_t value, std::uint32_t mask,
                                       std::uint32_t ones) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(ones));
  return result;
}

/// 2^z, to a few units in the last place. It is exactly 1 at 0, and 0 far below.
__device__ inline float exp2(float z) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(z));
  return result;
}

/// 1 / (1 + e^-z), to a few units in the last place.
__device__ inline float sigmoid(float z) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(result)
      : "f"(-std::numbers::log2e_v<float> * z));
  return result;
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

// A block's numbered barriers, for `threads` that either wait there or only pass.

__device__ inline void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ inline void pass(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Barriers that copies complete on.

/// Lets the copy engine and the tensor cores see what threads have put in shared memory.
__device__ inline void publish_shared() {
#if SWITCHGLU_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

__device__ inline void barrier_init(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  publish_shared();
}

__device__ inline void barrier_arrive(std::uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

/// Arrives once this thread's `copy_16` calls have landed.
__device__ inline void barrier_arrive_after_copies(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Holds the barrier, without arriving, until this thread's `copy_16` calls have landed.
__device__ inline void barrier_expect_copies(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_wait(std::uint32_t barrier, int parity) {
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

// Asynchronous copies from global to shared memory.

/// Copies 16 bytes if they `exist`, and otherwise writes zeros without reading.
__device__ inline void copy_16(std::uint32_t to, const void* from, bool exist = true) {
  asm volatile(
      "{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(static_cast<int>(exist))
      : "memory");
}

__device__ inline void copy_4(std::uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Closes a group of copies, which may be empty.
__device__ inline void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but the last `pending` groups, which are at most `kMost`.
template <int kMost>
__device__ __forceinline__ void wait_for_copies(int pending = kMost) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
}

#if SWITCHGLU_HOPPER
/// True in one lane of a whole warp.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Arrives, and holds the barrier until `copy_bulk` has delivered `bytes` to it.
__device__ inline void barrier_arrive_expecting(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Data that no other block will read is the first to leave the L2 cache.
__device__ inline void copy_bulk(std::uint32_t to, const void* from, int bytes,
                                 std::uint32_t barrier, bool is_shared) {
  std::uint64_t once, shared;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(shared));
  const std::uint64_t policy = is_shared ? shared : once;
  asm volatile("cp.async.bulk." SWITCHGLU_BULK_DESTINATION
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}
#endif

/// A whole warp asks for a multiple of 16 bytes to be brought to the L2 cache, on Hopper.
__device__ inline void prefetch_bulk([[maybe_unused]] const void* from,
                                     [[maybe_unused]] int bytes) {
#if SWITCHGLU_HOPPER
  if (elect_one())
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Tensor cores.

/// Loads `kCount` 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of matrix m's row
/// r.
template <int kCount, class Word>
__device__ inline void load_matrices(Word* to, std::uint32_t row) {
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

/// Likewise four, each transposed.
template <class Word>
__device__ inline void load_transposed(Word* to, std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0].bits), "=r"(to[1].bits), "=r"(to[2].bits), "=r"(to[3].bits)
               : "r"(row)
               : "memory");
}

#define SWITCHGLU_DEFINE_MMA(name, shape, type)                                \
  __device__ inline void name(float (&c)[4], uint4 a, uint2 b) {               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));         \
  }
SWITCHGLU_DEFINE_MMA(mma_bfloat16, "m16n8k16", "bf16")
SWITCHGLU_DEFINE_MMA(mma_float16, "m16n8k16", "f16")
SWITCHGLU_DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
#undef SWITCHGLU_DEFINE_MMA

}  // namespace switchglu::cuda::ptx
