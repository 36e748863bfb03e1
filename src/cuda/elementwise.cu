// The passes over rows of values, between and after the products.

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

/// A warp owns a row.
__global__ void __launch_bounds__(kThreads)
    align_kernel(const __grid_constant__ AlignExponents pass) {
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  ptx::await_previous_kernel();
  if (row < pass.rows) align_row(pass.hidden, pass.pitch, row);
}

constexpr int kSumColumns = 8;  // of a thread

template <class Row, class X>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ WeightedSum pass) {
  struct alignas(16) Piece {
    Couple<Row> couples[kSumColumns / 2];
  };
  __shared__ float scores[kMaxTopK];
  __shared__ int rows[kMaxTopK];

  const Routing& routing = pass.routing;
  const int token = blockIdx.y;
  const int column = kSumColumns * (blockIdx.x * kThreads + threadIdx.x);
  if (static_cast<int>(threadIdx.x) < routing.top_k) {
    const int pair = token * routing.top_k + threadIdx.x;
    rows[threadIdx.x] = pass.places == nullptr ? pair : pass.places[pair];
    scores[threadIdx.x] = routing.expert(pair) == Routing::kNoExpert ? 0 : routing.score(pair);
  }
  __syncthreads();
  ptx::await_previous_kernel();
  if (column >= pass.columns) return;

  float2 sums[kSumColumns / 2] = {};
#pragma unroll 4
  for (int slot = 0; slot < routing.top_k; ++slot) {
    const std::uint64_t at = std::int64_t{rows[slot]} * pass.padded_columns + column;
    const Piece piece = static_cast<const Piece*>(pass.rows.data)[at / kSumColumns];
    float score = scores[slot];
    if constexpr (kHasExponents<Row>) score *= exp2_of(pass.rows.exponents[at / kStripRows]);
#pragma unroll
    for (int i = 0; i < kSumColumns / 2; ++i) {
      const float2 term = piece.couples[i].floats();
      sums[i] = {fmaf(score, term.x, sums[i].x), fmaf(score, term.y, sums[i].y)};
    }
  }

  struct alignas(16) Result {
    Couple<X> couples[kSumColumns / 2];
  };
  X* out = static_cast<X*>(pass.y) + std::int64_t{token} * pass.columns + column;
  if (is_aligned(out, alignof(Result)) && column + kSumColumns <= pass.columns) {
    Result result;
#pragma unroll
    for (int i = 0; i < kSumColumns / 2; ++i)
      result.couples[i] = couple_of<X>(sums[i].x, sums[i].y);
    *reinterpret_cast<Result*>(out) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < kSumColumns / 2; ++i)
    store<X>(pass.y, pass.columns, token, column + 2 * i, sums[i]);
}

Entry<Activate> activate_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return activate_kernel<X>; });
}

Entry<WeightedSum> sum_entry(DType row_type, DType dtype) {
  return visit_float(dtype, [&]<class X>(X) {
    return row_type == dtype ? sum_kernel<X, X> : sum_kernel<float, X>;
  });
}

}  // namespace

void launch_activate(const Launcher& launch, const Activate& activate, DType dtype) {
  const auto blocks = static_cast<unsigned>(ceil_div(activate.couples, kThreads));
  launch(activate_entry(dtype), {blocks, kThreads}, activate);
}

void launch_align(const Launcher& launch, const AlignExponents& align) {
  launch(align_kernel, {ceil_div<unsigned>(align.rows, kThreads / kWarpSize), kThreads}, align);
}

void launch_sum(const Launcher& launch, const WeightedSum& sum, DType dtype) {
  const dim3 blocks(ceil_div(sum.columns, kSumColumns * kThreads), sum.routing.tokens);
  launch(sum_entry(sum.row_type, dtype), {blocks, kThreads}, sum);
}

void prepare_elementwise(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    prepare(activate_entry(dtype), gpu);
    prepare(sum_entry(DType::kFloat32, dtype), gpu);
    prepare(sum_entry(dtype, dtype), gpu);
  }
  prepare(align_kernel, gpu);
}

}  // namespace switchglu::cuda
