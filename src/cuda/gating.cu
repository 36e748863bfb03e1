// A gated activation by itself. A thread owns 16 bytes of y, or one element where rows or pointers
// are not aligned to that.

#include "backend/gating.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "cuda/operators.h"
#include "cuda/ptx.cuh"
#include "formats/activate.h"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPieceBytes = 16;

template <class X, int kCount>
struct alignas(kCount * sizeof(X)) Piece {
  X values[kCount];
};

template <class X, int kCount, bool kInterleaved, bool kBackward>
__global__ void __launch_bounds__(kThreads) gating_kernel(const __grid_constant__ Gating gating) {
  using Values = Piece<X, kCount>;
  const std::uint64_t mine = (std::uint64_t{blockIdx.x} * kThreads + threadIdx.x) * kCount;
  const std::int64_t row = mine / gating.width;
  const auto [first, second] = gating.runs(row, mine - row * gating.width, kCount);
  const GateForm<float> form(gating.activation);
  const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
  const auto load = [](const void* from, std::int64_t at) {
    return *reinterpret_cast<const Values*>(static_cast<const X*>(from) + at);
  };
  const auto store = [&](std::int64_t at, const Values& values) {
    *reinterpret_cast<Values*>(static_cast<X*>(gating.out) + at) = values;
  };
  ptx::await_previous_kernel();
  if (row >= gating.rows) return;

  // The two runs, and y or its gradient.
  Values both[] = {load(gating.gate_up, first), load(gating.gate_up, second)};
  Values y = kBackward ? load(gating.y_gradient, mine) : Values{};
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
void launch_as(const Gating& gating, const Gpu& gpu) {
  constexpr Entry<Gating> kEntries[2][2] = {
      {gating_kernel<X, kCount, false, false>, gating_kernel<X, kCount, false, true>},
      {gating_kernel<X, kCount, true, false>, gating_kernel<X, kCount, true, true>}};
  const auto blocks =
      static_cast<unsigned>(ceil_div(gating.rows * gating.width, kThreads * kCount));
  Launcher{gpu, gating.stream}(kEntries[gating.interleaved][gating.y_gradient != nullptr],
                               {blocks, kThreads}, gating);
}

}  // namespace

void launch(const Gating& gating, const Gpu& gpu) {
  visit_float(gating.dtype, [&]<class X>(X) {
    constexpr int kCount = kPieceBytes / sizeof(X);
    const bool in_pieces = gating.width % kCount == 0 && is_aligned(gating.gate_up, kPieceBytes) &&
                           is_aligned(gating.y_gradient, kPieceBytes) &&
                           is_aligned(gating.out, kPieceBytes);
    in_pieces ? launch_as<X, kCount>(gating, gpu) : launch_as<X, 1>(gating, gpu);
  });
}

}  // namespace switchglu::cuda
