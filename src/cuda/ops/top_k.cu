// A block is one warp, and selects for one token at a time.

#include <algorithm>

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "ops/top_k.h"

namespace switchglu::cuda {

namespace {

template <int kMax>
__global__ void __launch_bounds__(kWarpSize) top_k_kernel(const __grid_constant__ TopK op) {
  for (std::int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
    // In the loop, the wait follows what the compiler hoists out. Were the next kernel to start
    // before it, that kernel's blocks would be placed unevenly around the router's.
    ptx::pdl_wait_and_trigger();
    TopKSelector<CooperativeWarp, kMax>(op, token).run();
  }
}

template <int kMax>
constexpr std::pair<int, KernelFn<TopK>> kFor{kMax, top_k_kernel<kMax>};
constexpr std::array kKernels{kFor<128>, kFor<256>, kFor<512>, kFor<kMaxExperts>};

}  // namespace

void launch(const TopK& op, const OpContext& context, const Gpu& gpu) {
  constexpr std::int64_t kMaxBlocks = 1 << 16;
  const auto blocks = static_cast<int>(std::min(op.tokens, kMaxBlocks));
  const auto fitting = std::ranges::find_if(
      kKernels, [&](const auto& kernel) { return op.experts <= kernel.first; });
  Launcher{gpu, context.stream}(fitting->second, {{blocks}, {kWarpSize}}, op);
}

void prepare_top_k(const Gpu& gpu) {
  for (const auto& [max_experts, kernel] : kKernels) prepare(kernel, gpu);
}

}  // namespace switchglu::cuda
