#pragma once

// The GEMM kernels of one codec. The build compiles instantiate.cu.in once for each codec, and that
// includes no other codec's header, so a new format rebuilds only its own kernels.

#include "cuda/params.h"

namespace switchglu::cuda {

/// Those that the codec lacks for the activations' type are null.
struct GemmKernels {
  KernelFn<GemmParams> gemv = nullptr;
  KernelFn<SkinnyParams> skinny_narrow = nullptr, skinny_wide = nullptr;
  KernelFn<GroupedParams> grouped_mma = nullptr, prefill_mma = nullptr;
  KernelFn<GroupedParams> grouped_wgmma = nullptr, symmetric_wgmma = nullptr, grouped_fp8 = nullptr;
  KernelFn<UnpackedParams> unpacked_gemv = nullptr, unpacked_grouped = nullptr;
};

/// Sets the kernels of one translation unit: the WGMMA kernels, which need sm_90a, or all the
/// others. `group_size` is `specialized_group_size`'s.
template <class Codec, bool kWgmma>
void find_kernels(GemmKernels& kernels, DType dtype, int group_size);

}  // namespace switchglu::cuda
