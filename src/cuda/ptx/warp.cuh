#pragma once

// Wrappers for single instructions that CUDA C++ does not spell, and a thread's place in its warp.
// Throughout ptx/, shared memory is named by its 32-bit address.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "cuda/gpu.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define SWITCHGLU_HOPPER 1
#else
#define SWITCHGLU_HOPPER 0
#endif

/// Does for a lambda what `__forceinline__` does for a function.
#define SWITCHGLU_INLINE_LAMBDA __attribute__((always_inline))

namespace switchglu::cuda::ptx {

inline constexpr unsigned kFullMask = 0xFFFFFFFF;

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
  return __shfl_sync(kFullMask, value, 0);
}

/// Holds a value in registers, where the compiler would rather load it again at each use.
__device__ inline void keep_in_register(unsigned& value) { asm volatile("" : "+r"(value)); }
__device__ inline void keep_in_register(std::byte*& value) { asm volatile("" : "+l"(value)); }

/// Keeps the compiler from moving the work on a register across a fence or a wait.
__device__ inline void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void fence_operand(std::uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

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

/// Returns (value & mask) | ones, in one instruction.
__device__ inline std::uint32_t lop3_and_or(std::uint32_t value, std::uint32_t mask,
                                            std::uint32_t ones) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(ones));
  return result;
}

/// Rounds two packed pairs of float16 to four E4M3 values, and saturates. It needs Hopper.
__device__ inline std::uint32_t e4m3x4([[maybe_unused]] std::uint32_t low,
                                       [[maybe_unused]] std::uint32_t high) {
  std::uint32_t result = 0;
#if SWITCHGLU_HOPPER
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(result)
      : "r"(low), "r"(high));
#endif
  return result;
}

/// Returns 2^z, to a few units in the last place. It is exactly 1 at 0, and 0 far below.
__device__ inline float exp2(float z) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(z));
  return result;
}

/// Returns 1 / (1 + e^-z), to a few units in the last place.
__device__ inline float sigmoid(float z) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(result)
      : "f"(-std::numbers::log2e_v<float> * z));
  return result;
}

}  // namespace switchglu::cuda::ptx

namespace switchglu::cuda {

__device__ inline int uniform(int value) { return static_cast<int>(ptx::uniform(value)); }
template <class T>
__device__ T* uniform(T* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return reinterpret_cast<T*>(__shfl_sync(ptx::kFullMask, address, 0));
}
__device__ inline int warp_index() { return ptx::uniform(threadIdx.x / kWarpSize); }
__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

}  // namespace switchglu::cuda
