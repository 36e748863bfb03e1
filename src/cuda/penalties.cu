// The repetition penalty and the token masks. A block owns one row of logits.

#include "backend/penalties.h"
#include "cuda/operators.h"
#include "cuda/teams.cuh"

namespace switchglu::cuda {
namespace {

__global__ void __launch_bounds__(WholeBlock::kLanes)
    penalties_kernel(const __grid_constant__ Penalties penalties) {
  ptx::await_previous_kernel();
  penalties.apply<WholeBlock>(blockIdx.x);
}

}  // namespace

void launch(const Penalties& penalties, const Gpu& gpu) {
  Launcher{gpu, penalties.stream}(penalties_kernel, {dim3(penalties.count), WholeBlock::kLanes},
                                  penalties);
}

void prepare_penalties(const Gpu& gpu) { prepare(penalties_kernel, gpu); }

}  // namespace switchglu::cuda
