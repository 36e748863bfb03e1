// The passes over rows of values, between and after the products.

#include "cuda/epilogue.cuh"
#include "cuda/passes.h"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 128;

template <class X>
__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ Activate pass) {
  const unsigned at = 2 * (blockIdx.x * kThreads + threadIdx.x);
  const int row = at / pass.pitch;
  ptx::await_previous_kernel();
  float2 values{};
  if (row < pass.rows) {
    values = activate(pass.activation, *reinterpret_cast<const float2*>(pass.gate + at),
                      *reinterpret_cast<const float2*>(pass.up + at));
  }
  store_hidden<X, 1>(pass.hidden, pass.pitch, row < pass.rows ? row : -1, at % pass.pitch, values);
}

/// A thread owns 16 bytes of each of a token's rows.
template <class Row, class X>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Sum pass) {
  constexpr int kCouples = 8 / sizeof(Row);
  constexpr int kLoads = 8;
  struct alignas(16) Piece {
    Couple<Row> couples[kCouples];
  };
  struct alignas(kCouples * sizeof(Couple<X>)) Result {
    Couple<X> couples[kCouples];
  };

  const int token = blockIdx.y;
  const int column = 2 * kCouples * (blockIdx.x * kThreads + threadIdx.x);
  ptx::await_previous_kernel();
  int largest = 0;  // of one row's exponents
  if (const int slot = lane_index(); kHasExponents<Row> && slot < pass.top_k) {
    largest = pass.rows.largest[token * pass.top_k + slot];
  }

  float2 sums[kCouples] = {};
  for (int first = 0; first < pass.top_k; first += kLoads) {
    Piece pieces[kLoads] = {};
    int exponents[kLoads] = {};
    const auto for_each_row = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const unsigned at = (token * pass.top_k + first + i) * pass.pitch + column;
        if (first + i < pass.top_k && column < pass.pitch) load(i, at);
      }
    };
    for_each_row([&](int i, unsigned at) {
      pieces[i] = static_cast<const Piece*>(pass.rows.data)[at / (2 * kCouples)];
    });
    if (kHasExponents<Row> && __any_sync(ptx::kWholeWarp, largest != 0)) {
      for_each_row(
          [&](int i, unsigned at) { exponents[i] = pass.rows.exponents[at / kStripRows]; });
    }
#pragma unroll
    for (int i = 0; i < kLoads * kCouples; ++i) {
      const float gain = exp2_of(exponents[i / kCouples]);
      const float2 term = pieces[i / kCouples].couples[i % kCouples].floats();
      float2& sum = sums[i % kCouples];
      sum = {fmaf(gain, term.x, sum.x), fmaf(gain, term.y, sum.y)};
    }
  }

  X* out = static_cast<X*>(pass.y) + std::int64_t{token} * pass.columns + column;
  if (is_aligned(out, alignof(Result)) && column + 2 * kCouples <= pass.columns) {
    Result result;
#pragma unroll
    for (int i = 0; i < kCouples; ++i) result.couples[i] = couple_of<X>(sums[i].x, sums[i].y);
    *reinterpret_cast<Result*>(out) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCouples; ++i) store<X>(pass.y, pass.columns, token, column + 2 * i, sums[i]);
}

Entry<Activate> activate_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return activate_kernel<X>; });
}

Entry<Sum> sum_entry(DType row_type, DType dtype) {
  return visit_float(dtype, [&]<class X>(X) {
    return row_type == dtype ? sum_kernel<X, X> : sum_kernel<float, X>;
  });
}

}  // namespace

void launch_activate(const Launcher& launch, const Activate& activate, DType dtype) {
  launch(activate_entry(dtype),
         {ceil_div<unsigned>(activate.rows * activate.pitch / 2, kThreads), kThreads}, activate);
}

void launch_sum(const Launcher& launch, const Sum& sum, DType dtype) {
  const int row_threads = sum.pitch * static_cast<int>(size_of(sum.row_type)) / 16;
  const int row_blocks = ceil_div(row_threads, kThreads);
  // A few blocks would all gather on the first multiprocessors that have room. Shared memory that
  // they never use spreads them.
  constexpr int kFew = 6;
  const bool few = row_blocks * sum.tokens <= kFew * launch.gpu.multiprocessors;
  launch(sum_entry(sum.row_type, dtype),
         {dim3(row_blocks, sum.tokens), kThreads, few ? launch.gpu.shared_bytes / kFew : 0}, sum);
}

void prepare_elementwise(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    prepare(activate_entry(dtype), gpu);
    prepare(sum_entry(DType::kFloat32, dtype), gpu);
    prepare(sum_entry(dtype, dtype), gpu);
  }
}

}  // namespace switchglu::cuda
