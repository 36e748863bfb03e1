#pragma once

// Marks the small functions that CPU and GPU kernels share. They are always inlined, so that a copy
// compiled for a wide instruction set can never be the one that the linker keeps.
#ifdef __CUDACC__
#define SWITCHGLU_INLINE __host__ __device__ __forceinline__
#else
#define SWITCHGLU_INLINE [[gnu::always_inline]] inline
#endif
