// A warp takes one head of one token.

#include "backend/rotator.h"
#include "cuda/operators.h"
#include "cuda/teams.cuh"

namespace switchglu::cuda {
namespace {

constexpr int kWarps = 8;

template <class X>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotation_kernel(const __grid_constant__ Rotation rotation) {
  ptx::start_next_kernel();
  const int head = blockIdx.y * kWarps + warp_index();
  if (head >= rotation.all_heads()) return;
  const Rotator<Warp, X, false> rotator(rotation, blockIdx.x, head);
  ptx::wait_for_previous_kernel();
  rotator.run();
}

Entry<Rotation> rotation_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return rotation_kernel<X>; });
}

}  // namespace

void launch(const Rotation& rotation, const Gpu& gpu) {
  const Grid grid{dim3(rotation.count, ceil_div(rotation.all_heads(), kWarps)), kWarps * kWarpSize};
  Launcher{gpu, rotation.stream}(rotation_entry(rotation.cache.dtype), grid, rotation);
}

void prepare_rotation(DType dtype, const Gpu& gpu) { prepare(rotation_entry(dtype), gpu); }

}  // namespace switchglu::cuda
