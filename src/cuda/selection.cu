// From logits to experts and scores. A block is one warp, and takes a token at a time.

#include <algorithm>

#include "backend/selector.h"
#include "cuda/operators.h"
#include "cuda/teams.cuh"

namespace switchglu::cuda {
namespace {

template <int kMost>
__global__ void __launch_bounds__(kWarpSize)
    selection_kernel(const __grid_constant__ Selection selection) {
  for (std::int64_t token = blockIdx.x; token < selection.tokens; token += gridDim.x) {
    // In the loop, it follows what the compiler hoists out. Were the next kernel to start before
    // it, its blocks would be dealt unevenly around the router's.
    ptx::await_previous_kernel();
    Selector<Warp, kMost>(selection, token).run();
  }
}

template <int kMost>
constexpr std::pair<int, Entry<Selection>> kFor{kMost, selection_kernel<kMost>};
constexpr std::array kKernels{kFor<128>, kFor<256>, kFor<512>, kFor<kMaxExperts>};

}  // namespace

void launch(const Selection& selection, const Gpu& gpu) {
  constexpr std::int64_t kMostBlocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min(selection.tokens, kMostBlocks));
  const auto fitting = std::ranges::find_if(
      kKernels, [&](const auto& kernel) { return selection.experts <= kernel.first; });
  Launcher{gpu, selection.stream}(fitting->second, {blocks, kWarpSize}, selection);
}

void prepare_selection(const Gpu& gpu) {
  for (const auto& [most, kernel] : kKernels) prepare(kernel, gpu);
}

}  // namespace switchglu::cuda
