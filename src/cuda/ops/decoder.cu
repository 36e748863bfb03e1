// A model's small operators: the embedding, RMSNorm, RoPE, the penalties and sampling.

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "ops/norm.h"
#include "ops/rope.h"
#include "ops/sample.h"

namespace switchglu::cuda {

namespace {

template <class Codec>
struct EmbedVector {
  Embedding op;

  __device__ void operator()(int index) const { op.write<Codec>(index); }
};

template <class T>
struct alignas(16) Vector {
  T values[kHiddenVector];
};

/// A block owns a row, and a thread one vector of it.
template <class X>
__global__ void __launch_bounds__(CooperativeBlock::kSize)
    norm_kernel(const __grid_constant__ AddRmsNorm op) {
  static_assert(kMaxHiddenSize <= CooperativeBlock::kSize * kHiddenVector);
  ptx::pdl_trigger();  // The next GEMM only loads weights until this kernel has finished.
  const int column = threadIdx.x * kHiddenVector;
  const bool works = column < op.columns;
  const int at = op.input_offset(blockIdx.x) + column;
  Vector<float> weights{};
  Vector<float> residual{};
  if (works) weights = *reinterpret_cast<const Vector<float>*>(op.weights + column);
  ptx::pdl_wait();

  if (works) residual = *reinterpret_cast<const Vector<float>*>(op.residual + at);
  if (works && op.x != nullptr) {
    const Vector<X> x = *reinterpret_cast<const Vector<X>*>(static_cast<const X*>(op.x) + at);
#pragma unroll
    for (int i = 0; i < kHiddenVector; ++i)
      residual.values[i] += op.x_scale * to_float(x.values[i]);
    *reinterpret_cast<Vector<float>*>(op.residual + at) = residual;
  }
  float squares = 0;
#pragma unroll
  for (const float value : residual.values) squares += value * value;
  const float inverse_rms = rsqrtf(CooperativeBlock::sum(squares) / op.columns + op.epsilon);

  Vector<X> y;
#pragma unroll
  for (int i = 0; i < kHiddenVector; ++i)
    y.values[i] = from_float<X>(residual.values[i] * inverse_rms * weights.values[i]);
  if (works)
    *reinterpret_cast<Vector<X>*>(static_cast<X*>(op.y) + blockIdx.x * op.columns + column) = y;
}

KernelFn<AddRmsNorm> norm_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return norm_kernel<X>; });
}

constexpr int kRopeWarps = 8;

/// A warp owns one head of one token.
template <class X, int kMaxDim>
__global__ void __launch_bounds__(kRopeWarps* kWarpSize)
    rope_kernel(const __grid_constant__ RopeAppend op) {
  ptx::pdl_trigger();
  const int head = blockIdx.y * kRopeWarps + warp_index();
  if (head >= op.all_heads()) return;
  const RopeHead<CooperativeWarp, X, false, kMaxDim> rope(op, blockIdx.x, head);
  ptx::pdl_wait();
  rope.run();
}

KernelFn<RopeAppend> rope_kernel_for(DType dtype, int head_dim) {
  return visit_max_dim(head_dim, [&]<int kMaxDim>(std::integral_constant<int, kMaxDim>) {
    return visit_float(dtype, []<class X>(X) { return rope_kernel<X, kMaxDim>; });
  });
}

/// A block owns one row of logits, here and in `sample_kernel`.
__global__ void __launch_bounds__(CooperativeBlock::kSize)
    penalties_kernel(const __grid_constant__ Penalties op) {
  ptx::pdl_wait_and_trigger();
  op.apply<CooperativeBlock>(blockIdx.x);
}

__global__ void __launch_bounds__(CooperativeBlock::kSize)
    sample_kernel(const __grid_constant__ Sample op) {
  __shared__ SampleScratch scratch;
  RowSampler<CooperativeBlock> sampler(op, blockIdx.x, scratch);
  ptx::pdl_wait_and_trigger();
  const int token = sampler.run();
  if (threadIdx.x == 0) op.tokens[blockIdx.x] = token;
}

}  // namespace

void launch(const Embedding& op, const OpContext& context, const Gpu& gpu) {
  visit_codec(op.table.format, [&]<class Codec>(Codec) {
    launch_for_each({gpu, context.stream}, op.tokens * op.row_vectors(), EmbedVector<Codec>{op});
  });
}

void launch(const AddRmsNorm& op, const OpContext& context, const Gpu& gpu) {
  const int threads = round_up(op.columns / kHiddenVector, kWarpSize);
  Launcher{gpu, context.stream}(norm_kernel_for(op.dtype), {{op.count}, {threads}}, op);
}

void launch(const RopeAppend& op, const OpContext& context, const Gpu& gpu) {
  const Grid grid{{op.count, ceil_div(op.all_heads(), kRopeWarps)}, {kRopeWarps * kWarpSize}};
  Launcher{gpu, context.stream}(rope_kernel_for(op.cache.dtype, op.cache.heads.head_dim), grid, op);
}

void launch(const Penalties& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(penalties_kernel, {{op.count}, {CooperativeBlock::kSize}}, op);
}

void launch(const Sample& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(sample_kernel, {{op.count}, {CooperativeBlock::kSize}}, op);
}

void prepare_decoder(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    prepare(norm_kernel_for(dtype), gpu);
    for (const int size : {kHeadDimMultiple, kMaxHeadDim})
      prepare(rope_kernel_for(dtype, size), gpu);
  }
  prepare(penalties_kernel, gpu);
  prepare(sample_kernel, gpu);
}

}  // namespace switchglu::cuda
