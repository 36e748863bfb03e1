// The kernels of every `RowOperator`, in which a block owns a row.

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "cuda/ptx/mma.cuh"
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

/// A block's `Row` of a `VectorOperator`. Threads past the row's end read its last vector, since a
/// branch would keep the loads from being in flight together.
struct RegisterRow {
  template <class T>
  struct alignas(16) Values {
    Packed2<T> pairs[kRowVector / 2];

    __device__ float operator()(int i) const {
      const float2 both = pairs[i / 2].floats();
      return i % 2 == 0 ? both.x : both.y;
    }
  };

  int columns;
  unsigned vector = min(threadIdx.x, static_cast<unsigned>(columns) / kRowVector - 1);
  bool has_vector = vector == threadIdx.x;

  template <class T>
  __device__ Values<T> read(const T* from) const {
    return reinterpret_cast<const Values<T>*>(from)[vector];
  }
  template <class T>
  __device__ Values<T> read_any(const T* from) const {
    return from == nullptr ? Values<T>{} : read(from);
  }
  template <class T, class Function>
  __device__ Values<T> write(T* to, const Function& value) const {
    Values<T> values;
#pragma unroll
    for (int i = 0; i < kRowVector; i += 2) values.pairs[i / 2] = pack2<T>(value(i), value(i + 1));
    if (has_vector) reinterpret_cast<Values<T>*>(to)[vector] = values;
    return values;
  }
  template <class Function>
  __device__ float sum(const Function& term) const {
    float own = 0;
#pragma unroll
    for (int i = 0; i < kRowVector; ++i) own += term(i);
    return CooperativeBlock::sum(has_vector ? own : 0);
  }
  template <class Function>
  __device__ float inverse_rms(const Function& values, float epsilon) const {
    const float squares = sum([&](int i) { return values(i) * values(i); });
    return switchglu::inverse_rms(squares, columns, epsilon);
  }
  __device__ static float sigmoid(float x) { return ptx::sigmoid(x); }
  __device__ static void wait() { ptx::pdl_wait(); }
};

template <class Op, class X>
__global__ void __launch_bounds__(Op::kMaxColumns / kRowVector)
    vector_kernel(const __grid_constant__ Op op) {
  static_assert(Op::kMaxColumns <= CooperativeBlock::kSize * kRowVector);
  ptx::pdl_trigger();
  op.template run<RegisterRow, X>(blockIdx.x);
}

template <class Op>
KernelFn<Op> kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) {
    if constexpr (VectorOperator<Op>) {
      return vector_kernel<Op, X>;
    } else {
      return row_kernel<Op, X>;
    }
  });
}

template <class... Op>
void prepare_each(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) (prepare(kernel_for<Op>(dtype), gpu), ...);
}

}  // namespace

template <RowOperator Op>
void launch(const Op& op, const OpContext& context, const Gpu& gpu) {
  int threads = RowBlock::kSize;
  if constexpr (VectorOperator<Op>) threads = round_up(op.row_columns() / kRowVector, kWarpSize);
  Launcher{gpu, context.stream}(kernel_for<Op>(op.dtype), {{op.row_count()}, {threads}}, op);
}

template void launch(const ActivateLowRank&, const OpContext&, const Gpu&);
template void launch(const AddConvolved&, const OpContext&, const Gpu&);
template void launch(const AddRmsNorm&, const OpContext&, const Gpu&);
template void launch(const GateNgrams&, const OpContext&, const Gpu&);
template void launch(const IndexAppend&, const OpContext&, const Gpu&);
template void launch(const InjectAndNorm&, const OpContext&, const Gpu&);
template void launch(const MixStreams&, const OpContext&, const Gpu&);
template void launch(const SandwichNorm&, const OpContext&, const Gpu&);
template void launch(const SaveHistory&, const OpContext&, const Gpu&);
template void launch(const SoftCap&, const OpContext&, const Gpu&);

void prepare_row_operators(const Gpu& gpu) {
  prepare_each<ActivateLowRank, AddConvolved, AddRmsNorm, GateNgrams, IndexAppend, InjectAndNorm,
               MixStreams, SandwichNorm, SaveHistory, SoftCap>(gpu);
}

}  // namespace switchglu::cuda
