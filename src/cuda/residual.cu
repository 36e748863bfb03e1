#include "backend/residual.h"
#include "cuda/each.cuh"
#include "cuda/operators.h"
#include "cuda/teams.cuh"

namespace switchglu::cuda {
namespace {

template <class Codec>
struct EmbedRun {
  Embedding embedding;

  __device__ void operator()(int run) const { embedding.write<Codec>(run); }
};

template <class T>
struct alignas(16) Run {
  T values[kResidualRun];
};

/// A block owns a row, and a thread one run of it.
template <class X>
__global__ void __launch_bounds__(WholeBlock::kLanes)
    norm_kernel(const __grid_constant__ Norm norm) {
  static_assert(kMaxResidual <= WholeBlock::kLanes * kResidualRun);
  ptx::start_next_kernel();  // a product, which only fetches weights until this has finished
  const int column = threadIdx.x * kResidualRun;
  const bool works = column < norm.columns;
  const int at = norm.first_of(blockIdx.x) + column;
  Run<float> weights{};
  Run<float> residual{};
  if (works) weights = *reinterpret_cast<const Run<float>*>(norm.weights + column);
  ptx::wait_for_previous_kernel();

  if (works) residual = *reinterpret_cast<const Run<float>*>(norm.residual + at);
  if (works && norm.term != nullptr) {
    const Run<X> term = *reinterpret_cast<const Run<X>*>(static_cast<const X*>(norm.term) + at);
#pragma unroll
    for (int i = 0; i < kResidualRun; ++i)
      residual.values[i] += norm.term_scale * to_float(term.values[i]);
    *reinterpret_cast<Run<float>*>(norm.residual + at) = residual;
  }
  float squares = 0;
#pragma unroll
  for (const float value : residual.values) squares += value * value;
  const float gain = rsqrtf(WholeBlock::sum(squares) / norm.columns + norm.epsilon);

  Run<X> y;
#pragma unroll
  for (int i = 0; i < kResidualRun; ++i)
    y.values[i] = from_float<X>(residual.values[i] * gain * weights.values[i]);
  if (works)
    *reinterpret_cast<Run<X>*>(static_cast<X*>(norm.y) + blockIdx.x * norm.columns + column) = y;
}

Entry<Norm> norm_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return norm_kernel<X>; });
}

}  // namespace

void launch(const Embedding& embedding, const Gpu& gpu) {
  visit_codec(embedding.table.format, [&]<class Codec>(Codec) {
    launch_each({gpu, embedding.stream}, embedding.tokens * embedding.row_runs(),
                EmbedRun<Codec>{embedding});
  });
}

void launch(const Norm& norm, const Gpu& gpu) {
  const int threads = round_up(norm.columns / kResidualRun, kWarpSize);
  Launcher{gpu, norm.stream}(norm_entry(norm.dtype), {dim3(norm.count), dim3(threads)}, norm);
}

void prepare_norm(DType dtype, const Gpu& gpu) { prepare(norm_entry(dtype), gpu); }

}  // namespace switchglu::cuda
