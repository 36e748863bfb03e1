// The kernels of the cache of experts, and of the hand-off to the CPU.

#include "cuda/fetch.cuh"
#include "cuda/operators.h"
#include "cuda/ops/polling.cuh"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda {

namespace {

using PollingBlock = Polling<CooperativeThreads<256>>;

/// One block makes all the decisions.
template <class Op>
__global__ void __launch_bounds__(PollingBlock::kSize)
    decide_kernel(const __grid_constant__ Op op) {
  __shared__ ExpertUses uses;
  if constexpr (std::is_same_v<Op, PlaceExperts>) {
    // A step's weights have pushed the state out of the L2 cache since this layer's last call.
    constexpr int kLineWords = 32;
    if (const int first = threadIdx.x * kLineWords; first < op.routing.experts) {
      ptx::prefetch_line(op.cache.slot_of_expert + first);
      ptx::prefetch_line(op.cache.expert_in_slot + first);
      ptx::prefetch_line(op.cache.heat + first);
    }
  }
  ptx::pdl_wait_and_trigger();
  op.template run<PollingBlock>(uses);
}

template <class X>
__global__ void __launch_bounds__(PollingBlock::kSize)
    add_host_results_kernel(const __grid_constant__ AddHostResults op) {
  ptx::pdl_wait_and_trigger();
  op.run<PollingBlock, X>(blockIdx.x, gridDim.x);
}

KernelFn<AddHostResults> add_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return add_host_results_kernel<X>; });
}

}  // namespace

void launch(const PlaceExperts& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(decide_kernel<PlaceExperts>, {{1}, {PollingBlock::kSize}}, op);
}

void launch(const ListExperts& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(decide_kernel<ListExperts>, {{1}, {PollingBlock::kSize}}, op);
}

void launch(const FetchExperts& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(fetch_kernel, {{gpu.sm_count}, {kFetchThreads}}, FetchParams(op));
}

void launch(const AddHostResults& op, const OpContext& context, const Gpu& gpu) {
  constexpr int kMaxBlocks = 16;  // each of which polls the host
  const int runs = ceil_div(op.count, +AddHostResults::kRunColumns);
  Launcher{gpu, context.stream}(
      add_kernel_for(op.dtype),
      {{std::min(ceil_div(runs, +PollingBlock::kSize), kMaxBlocks)}, {PollingBlock::kSize}}, op);
}

void prepare_offload(const Gpu& gpu) {
  prepare(decide_kernel<PlaceExperts>, gpu);
  prepare(decide_kernel<ListExperts>, gpu);
  prepare(fetch_kernel, gpu);
  for (const DType dtype : kFloatTypes) prepare(add_kernel_for(dtype), gpu);
}

}  // namespace switchglu::cuda
