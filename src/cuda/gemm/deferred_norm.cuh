#pragma once

// The two halves of a `DeferredNorm`, in the GEMV and the skinny GEMM. Both follow the PDL wait.

#include "cuda/layout.h"
#include "cuda/ptx/mma.cuh"

namespace switchglu::cuda {

static_assert(DeferredNorm::kRunColumns == kTileN, "an N-tile sums its own squares");

/// Returns the factor that a token's x still lacks. A whole warp calls this.
__device__ inline float inverse_rms(const DeferredNorm& norm, int token) {
  constexpr int kLoads = 4;  // in flight at once
  if (!norm) return 1;
  const int runs = static_cast<unsigned>(norm.columns) / kTileN;
  const float* squares = norm.squares + token * runs;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < runs; first += kLoads * kWarpSize) {
    float terms[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int run = first + i * kWarpSize + lane_index();
      terms[i] = run < runs ? squares[run] : 0;
    }
    sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
  }
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
  return rsqrtf(__fdividef(sum, norm.columns) + norm.epsilon);
}

/// Two neighbouring columns of a token's residual, which are loaded ahead of the main loop.
class ResidualPair {
 public:
  __device__ void load(const DeferredNorm& norm, int token, int column) {
    values_ = *reinterpret_cast<const float2*>(norm.residual + token * norm.columns + column);
    weights_ = *reinterpret_cast<const float2*>(norm.weights + column);
  }

  /// Adds the GEMM's result. A whole warp calls this, with an N-tile's eight pairs in lanes
  /// `kLaneStride` apart.
  template <class X, int kLaneStride>
  __device__ void add(const DeferredNorm& norm, int token, int column, float2 y,
                      bool writes) const {
    const float2 sums{fmaf(norm.y_scale, y.x, values_.x), fmaf(norm.y_scale, y.y, values_.y)};
    const unsigned at = token * norm.columns + column;
    if (writes) {
      *reinterpret_cast<float2*>(norm.residual + at) = sums;
      static_cast<Packed2<X>*>(norm.x)[at / 2] = pack2<X>(sums.x * weights_.x, sums.y * weights_.y);
    }
    float squares = sums.x * sums.x + sums.y * sums.y;
#pragma unroll
    for (int distance = 1; distance < kTileN / 2; distance *= 2)
      squares += __shfl_xor_sync(ptx::kFullMask, squares, distance * kLaneStride);
    if (writes && column % kTileN == 0) norm.squares[at / kTileN] = squares;
  }

 private:
  float2 values_{}, weights_{};
};

/// float16 has no deferred norms.
template <class X>
inline constexpr bool kDefersNorms = !std::is_same_v<X, Float16>;

}  // namespace switchglu::cuda
