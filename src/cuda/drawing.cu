// From logits to tokens. A block takes one row.

#include "backend/sampler.h"
#include "cuda/operators.h"
#include "cuda/teams.cuh"

namespace switchglu::cuda {
namespace {

__global__ void __launch_bounds__(WholeBlock::kLanes)
    drawing_kernel(const __grid_constant__ Drawing drawing) {
  __shared__ SamplerScratch scratch;
  Sampler<WholeBlock> sampler(drawing, blockIdx.x, scratch);
  ptx::await_previous_kernel();
  const int token = sampler.run();
  if (threadIdx.x == 0) drawing.tokens[blockIdx.x] = token;
}

}  // namespace

void launch(const Drawing& drawing, const Gpu& gpu) {
  Launcher{gpu, drawing.stream}(drawing_kernel, {dim3(drawing.count), WholeBlock::kLanes}, drawing);
}

void prepare_drawing(const Gpu& gpu) { prepare(drawing_kernel, gpu); }

}  // namespace switchglu::cuda
