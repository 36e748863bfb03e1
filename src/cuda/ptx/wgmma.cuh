#pragma once

// Hopper's warpgroup MMA (WGMMA): 64 rows of A in registers, times up to 144 rows of B in shared
// memory, over 32 bytes of their columns. It runs asynchronously, between `wgmma_fence` and
// `wgmma_wait`.

#include <cstdint>
#include <type_traits>

#include "core/floats.h"

namespace switchglu::cuda::ptx {

/// Returns the matrix descriptor of rows of 128 bytes, eight at every `stride` bytes and
/// 1024-aligned, whose 16-byte chunks are swizzled by `row % 8`. Adding 2 to the result moves one
/// WGMMA on. A transposed B has its next 128 bytes of columns `segment_stride` further.
__device__ inline std::uint64_t swizzle_128b_descriptor(std::uint32_t address, std::uint64_t stride,
                                                        std::uint32_t segment_stride = 16) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  return kSwizzle128 | stride >> 4 << 32 | segment_stride >> 4 << 16 | (address & 0x3FFFF) >> 4;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the last `kPending` groups may still be running.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Each warpgroup of a block may trade registers with the others.
template <int kCount>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The instruction names every one of its accumulators, so the lists for each width are built up by
// macros. The other operands come first, to have the same numbers at every width.
// clang-format off
#define SWITCHGLU_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SWITCHGLU_SUMS_16 SWITCHGLU_FOUR(0), SWITCHGLU_FOUR(4)
#define SWITCHGLU_SUMS_24 SWITCHGLU_SUMS_16, SWITCHGLU_FOUR(8)
#define SWITCHGLU_SUMS_32 SWITCHGLU_SUMS_24, SWITCHGLU_FOUR(12)
#define SWITCHGLU_SUMS_40 SWITCHGLU_SUMS_32, SWITCHGLU_FOUR(16)
#define SWITCHGLU_SUMS_48 SWITCHGLU_SUMS_40, SWITCHGLU_FOUR(20)
#define SWITCHGLU_SUMS_56 SWITCHGLU_SUMS_48, SWITCHGLU_FOUR(24)
#define SWITCHGLU_SUMS_64 SWITCHGLU_SUMS_56, SWITCHGLU_FOUR(28)
#define SWITCHGLU_SUMS_72 SWITCHGLU_SUMS_64, SWITCHGLU_FOUR(32)
#define SWITCHGLU_SUMS_80 SWITCHGLU_SUMS_72, SWITCHGLU_FOUR(36)
#define SWITCHGLU_SUMS_96 SWITCHGLU_SUMS_80, SWITCHGLU_FOUR(40), SWITCHGLU_FOUR(44)
#define SWITCHGLU_SUMS_112 SWITCHGLU_SUMS_96, SWITCHGLU_FOUR(48), SWITCHGLU_FOUR(52)
#define SWITCHGLU_SUMS_128 SWITCHGLU_SUMS_112, SWITCHGLU_FOUR(56), SWITCHGLU_FOUR(60)
#define SWITCHGLU_SUMS_144 SWITCHGLU_SUMS_128, SWITCHGLU_FOUR(64), SWITCHGLU_FOUR(68)
#define SWITCHGLU_NAMES_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define SWITCHGLU_NAMES_24 SWITCHGLU_NAMES_16 ", %13, %14, %15, %16"
#define SWITCHGLU_NAMES_32 SWITCHGLU_NAMES_24 ", %17, %18, %19, %20"
#define SWITCHGLU_NAMES_40 SWITCHGLU_NAMES_32 ", %21, %22, %23, %24"
#define SWITCHGLU_NAMES_48 SWITCHGLU_NAMES_40 ", %25, %26, %27, %28"
#define SWITCHGLU_NAMES_56 SWITCHGLU_NAMES_48 ", %29, %30, %31, %32"
#define SWITCHGLU_NAMES_64 SWITCHGLU_NAMES_56 ", %33, %34, %35, %36"
#define SWITCHGLU_NAMES_72 SWITCHGLU_NAMES_64 ", %37, %38, %39, %40"
#define SWITCHGLU_NAMES_80 SWITCHGLU_NAMES_72 ", %41, %42, %43, %44"
#define SWITCHGLU_NAMES_96 SWITCHGLU_NAMES_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define SWITCHGLU_NAMES_112 SWITCHGLU_NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define SWITCHGLU_NAMES_128 SWITCHGLU_NAMES_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define SWITCHGLU_NAMES_144 SWITCHGLU_NAMES_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define SWITCHGLU_WGMMA(n, k, type, adds, transposes)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type     \
               " {" SWITCHGLU_NAMES_##n "}, {%0, %1, %2, %3}, %4, " adds ", 1, 1" transposes ";" \
               : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(rows), SWITCHGLU_SUMS_##n)
#define SWITCHGLU_HALVES(n, adds, transposes)                                          \
  if constexpr (kRows == n && std::is_same_v<X, BFloat16>) SWITCHGLU_WGMMA(n, 16, "bf16", adds, transposes); \
  if constexpr (kRows == n && std::is_same_v<X, Float16>) SWITCHGLU_WGMMA(n, 16, "f16", adds, transposes);
#define SWITCHGLU_WIDTH(n)                                                             \
  SWITCHGLU_HALVES(n, "1", ", 0")                                                      \
  if constexpr (kRows == n && std::is_same_v<X, E4M3>) SWITCHGLU_WGMMA(n, 32, "e4m3", "1", "");

/// Adds to `kRows / 2` accumulators at `d`: four for each 8 rows of B, laid out as `mma`'s.
template <class X, int kRows>
__device__ void wgmma(float* d, uint4 a, std::uint64_t rows) {
  static_assert(kRows % (kRows < 80 ? 8 : 16) == 0 && kRows >= 16 && kRows <= 144);
  SWITCHGLU_WIDTH(16) SWITCHGLU_WIDTH(24) SWITCHGLU_WIDTH(32) SWITCHGLU_WIDTH(40)
  SWITCHGLU_WIDTH(48) SWITCHGLU_WIDTH(56) SWITCHGLU_WIDTH(64) SWITCHGLU_WIDTH(72)
  SWITCHGLU_WIDTH(80) SWITCHGLU_WIDTH(96) SWITCHGLU_WIDTH(112) SWITCHGLU_WIDTH(128)
  SWITCHGLU_WIDTH(144)
}

/// Does the same, but overwrites the accumulators.
template <class X, int kRows>
__device__ void wgmma_overwrite(float* d, uint4 a, std::uint64_t rows) {
  static_assert(kRows == 128);
  SWITCHGLU_HALVES(128, "0", ", 0")
}

/// Adds the product with a B that is stored transposed, as 16 rows of `kRows` columns.
template <class X, int kRows>
__device__ void wgmma_transposed(float* d, uint4 a, std::uint64_t rows) {
  static_assert(kRows == 64 || kRows == 128);
  SWITCHGLU_HALVES(64, "1", ", 1") SWITCHGLU_HALVES(128, "1", ", 1")
}
// clang-format on

}  // namespace switchglu::cuda::ptx
