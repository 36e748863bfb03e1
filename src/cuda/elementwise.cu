// The unfused path's activation and weighted sum. A thread owns one couple of a result.

#include "cuda/epilogue.cuh"
#include "cuda/passes.h"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 256;

template <class X>
__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ Activate pass) {
  const std::int64_t mine = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t couple = min(mine, pass.couples - 1);
  ptx::await_previous_kernel();
  const float2 values =
      activate(pass.activation, reinterpret_cast<const float2*>(pass.gate)[couple],
               reinterpret_cast<const float2*>(pass.up)[couple]);
  store_hidden<X, 1>(pass.hidden, couple, values, couple == mine);
}

template <class X>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ WeightedSum pass) {
  const Routing& routing = pass.routing;
  const int token = blockIdx.y;
  const int column = 2 * (blockIdx.x * kThreads + threadIdx.x);
  __shared__ float scores[kMaxTopK];
  if (static_cast<int>(threadIdx.x) < routing.top_k) {
    const int pair = token * routing.top_k + threadIdx.x;
    scores[threadIdx.x] = routing.expert(pair) == Routing::kNoExpert ? 0 : routing.score(pair);
  }
  __syncthreads();
  ptx::await_previous_kernel();
  if (column >= pass.columns) return;
  const float* rows =
      pass.rows + std::int64_t{token} * routing.top_k * pass.padded_columns + column;
  float2 sum{};
#pragma unroll 8
  for (int slot = 0; slot < routing.top_k; ++slot) {
    const float2 term = *reinterpret_cast<const float2*>(rows + slot * pass.padded_columns);
    sum = {fmaf(scores[slot], term.x, sum.x), fmaf(scores[slot], term.y, sum.y)};
  }
  store<X>(pass.y, pass.columns, token, column, sum);
}

Entry<Activate> activate_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return activate_kernel<X>; });
}

Entry<WeightedSum> sum_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return sum_kernel<X>; });
}

}  // namespace

void launch_activate(const Launcher& launch, const Activate& activate, DType dtype) {
  const auto blocks = static_cast<unsigned>(ceil_div(activate.couples, kThreads));
  launch(activate_entry(dtype), {blocks, kThreads}, activate);
}

void launch_sum(const Launcher& launch, const WeightedSum& sum, DType dtype) {
  const dim3 blocks(ceil_div(sum.columns, 2 * kThreads), sum.routing.tokens);
  launch(sum_entry(dtype), {blocks, kThreads}, sum);
}

void prepare_elementwise(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    prepare(activate_entry(dtype), gpu);
    prepare(sum_entry(dtype), gpu);
  }
}

}  // namespace switchglu::cuda
