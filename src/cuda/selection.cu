// From logits to experts and scores. A block is one warp, and takes a token at a time.

#include <algorithm>

#include "backend/selection.h"
#include "cuda/operators.h"
#include "cuda/warp.cuh"

namespace switchglu::cuda {
namespace {

struct Warp {
  static constexpr int kLanes = kWarpSize;

  __device__ static int lane() { return lane_index(); }
  __device__ static unsigned max(unsigned value) {
    return __reduce_max_sync(ptx::kWholeWarp, value);
  }
  __device__ static unsigned min(unsigned value) {
    return __reduce_min_sync(ptx::kWholeWarp, value);
  }
  __device__ static float sum(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value += __shfl_xor_sync(ptx::kWholeWarp, value, distance);
    }
    return value;
  }
  __device__ static void sync() { __syncwarp(); }
};

__global__ void __launch_bounds__(kWarpSize)
    selection_kernel(const __grid_constant__ Selection selection) {
  extern __shared__ std::uint32_t scratch[];
  ptx::await_previous_kernel();
  for (std::int64_t token = blockIdx.x; token < selection.tokens; token += gridDim.x) {
    Selector<Warp>(selection, token, scratch).run();
    __syncwarp();
  }
}

}  // namespace

void launch(const Selection& selection, const Gpu& gpu) {
  constexpr std::int64_t kMostBlocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min(selection.tokens, kMostBlocks));
  Launcher{gpu, selection.stream}(selection_kernel,
                                  {blocks, kWarpSize, 4 * selection.scratch_words()}, selection);
}

void prepare_selection(const Gpu& gpu) { prepare(selection_kernel, gpu); }

}  // namespace switchglu::cuda
