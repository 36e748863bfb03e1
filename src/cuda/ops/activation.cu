// A gated activation by itself. A thread owns 16 bytes of y, or one element where rows or pointers
// are not aligned to that.

#include "cuda/operators.h"
#include "cuda/ptx/sync.cuh"
#include "ops/activation.h"

namespace switchglu::cuda {

namespace {

constexpr int kThreads = 256;
constexpr int kChunkBytes = 16;

template <class X, int kCount>
struct alignas(kCount * sizeof(X)) Chunk {
  X values[kCount];
};

template <class X, int kCount, bool kInterleaved, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ GatedActivation op) {
  using Values = Chunk<X, kCount>;
  const std::uint64_t mine = (std::uint64_t{blockIdx.x} * kThreads + threadIdx.x) * kCount;
  const std::int64_t row = mine / op.columns;
  const auto [first, second] = op.input_offsets(row, mine - row * op.columns, kCount);
  const GateForm<float> form(op.activation);
  const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
  const auto load = [](const void* from, std::int64_t at) {
    return *reinterpret_cast<const Values*>(static_cast<const X*>(from) + at);
  };
  const auto store = [&](std::int64_t at, const Values& values) {
    *reinterpret_cast<Values*>(static_cast<X*>(op.out) + at) = values;
  };
  ptx::pdl_wait_and_trigger();
  if (row >= op.rows) return;

  // The two runs, and y or its gradient.
  Values both[] = {load(op.gate_up, first), load(op.gate_up, second)};
  Values y = kBackward ? load(op.y_gradient, mine) : Values{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto element = [&](int which) -> X& {
      const int at = kInterleaved ? 2 * i + which : which * kCount + i;
      return both[at / kCount].values[at % kCount];
    };
    X& gate = element(0);
    X& up = element(1);
    if constexpr (kBackward) {
      const auto by = form.derivatives(to_float(gate), to_float(up), sigmoid);
      gate = from_float<X>(by.gate * to_float(y.values[i]));
      up = from_float<X>(by.up * to_float(y.values[i]));
    } else {
      y.values[i] = from_float<X>(form(to_float(gate), to_float(up), sigmoid));
    }
  }
  if constexpr (kBackward) {
    store(first, both[0]);
    store(second, both[1]);
  } else {
    store(mine, y);
  }
}

template <class X, int kCount>
void launch_as(const GatedActivation& op, const OpContext& context, const Gpu& gpu) {
  constexpr KernelFn<GatedActivation> kKernels[2][2] = {
      {activation_kernel<X, kCount, false, false>, activation_kernel<X, kCount, false, true>},
      {activation_kernel<X, kCount, true, false>, activation_kernel<X, kCount, true, true>}};
  const auto blocks = static_cast<int>(ceil_div(op.rows * op.columns, kThreads * kCount));
  Launcher{gpu, context.stream}(kKernels[op.interleaved][op.y_gradient != nullptr],
                                {{blocks}, {kThreads}}, op);
}

}  // namespace

void launch(const GatedActivation& op, const OpContext& context, const Gpu& gpu) {
  visit_float(op.dtype, [&]<class X>(X) {
    constexpr int kCount = kChunkBytes / sizeof(X);
    const bool in_chunks = op.columns % kCount == 0 && is_aligned(op.gate_up, kChunkBytes) &&
                           is_aligned(op.y_gradient, kChunkBytes) &&
                           is_aligned(op.out, kChunkBytes);
    in_chunks ? launch_as<X, kCount>(op, context, gpu) : launch_as<X, 1>(op, context, gpu);
  });
}

}  // namespace switchglu::cuda
