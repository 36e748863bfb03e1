// The kernel of every `RowOperator`, in which a block owns a row.

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "ops/hyper_connection.h"
#include "ops/indexer.h"
#include "ops/norm.h"

namespace switchglu::cuda {

namespace {

using RowBlock = CooperativeThreads<256>;

template <class Op, class X>
__global__ void __launch_bounds__(RowBlock::kSize) row_kernel(const __grid_constant__ Op op) {
  ptx::pdl_trigger();  // The next GEMM only loads weights until this kernel has finished.
  ptx::pdl_wait();
  op.template run<RowBlock, X>(blockIdx.x);
}

template <class Op>
KernelFn<Op> kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return row_kernel<Op, X>; });
}

template <class... Op>
void prepare_each(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) (prepare(kernel_for<Op>(dtype), gpu), ...);
}

}  // namespace

template <RowOperator Op>
void launch(const Op& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(kernel_for<Op>(op.dtype), {{op.row_count()}, {RowBlock::kSize}},
                                op);
}

template void launch(const ActivateLowRank&, const OpContext&, const Gpu&);
template void launch(const AddConvolved&, const OpContext&, const Gpu&);
template void launch(const GateNgrams&, const OpContext&, const Gpu&);
template void launch(const IndexAppend&, const OpContext&, const Gpu&);
template void launch(const InjectAndNorm&, const OpContext&, const Gpu&);
template void launch(const MixStreams&, const OpContext&, const Gpu&);
template void launch(const SandwichNorm&, const OpContext&, const Gpu&);
template void launch(const SaveHistory&, const OpContext&, const Gpu&);
template void launch(const SoftCap&, const OpContext&, const Gpu&);

void prepare_row_operators(const Gpu& gpu) {
  prepare_each<ActivateLowRank, AddConvolved, GateNgrams, IndexAppend, InjectAndNorm, MixStreams,
               SandwichNorm, SaveHistory, SoftCap>(gpu);
}

}  // namespace switchglu::cuda
