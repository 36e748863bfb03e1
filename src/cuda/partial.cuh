#pragma once

// Attention over some of a row's positions, and how such *partials* are merged.

#include <cfloat>
#include <numbers>

#include "backend/attention.h"
#include "cuda/mma.cuh"

namespace switchglu::cuda {

/// A partial is a head's sums, and then its largest logit and the total of its weights.
constexpr int partial_floats(int head_size) { return head_size + 4; }

struct AttentionLaunch {
  Attention attention;
  int first_stretch = 0;
  int splits = 1;  ///< above 1, the workspace gets partials: [stretch][head][split]
};

/// Four columns of a row, over some of its positions. Logits are in powers of two.
struct Partial {
  float4 sums{};
  float top = -FLT_MAX;
  float total = 0;

  /// Of `count` partials `pitch` floats apart, `kLoads` at a time.
  template <int kLoads>
  __device__ static Partial merge(const float* first, int pitch, int count, int size, int column) {
    Partial all;
    for (int done = 0; done < count; done += kLoads) {
      float4 sums[kLoads];
      float2 ends[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float* one = first + min(done + i, count - 1) * pitch;
        sums[i] = *reinterpret_cast<const float4*>(one + column);
        ends[i] = *reinterpret_cast<const float2*>(one + size);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (done + i < count) all.add({sums[i], ends[i].x, ends[i].y});
      }
    }
    return all;
  }

  __device__ void add(const Partial& other) {
    const float higher = fmaxf(top, other.top);
    const float a = exp2f(top - higher);
    const float b = exp2f(other.top - higher);
    sums = {a * sums.x + b * other.sums.x, a * sums.y + b * other.sums.y,
            a * sums.z + b * other.sums.z, a * sums.w + b * other.sums.w};
    total = a * total + b * other.total;
    top = higher;
  }

  /// As the whole result of a head, which starts at `at` in y.
  template <class X>
  __device__ void finish(const Attention& attention, int head, int at, int column) {
    if (attention.sinks != nullptr)
      add({{}, attention.sinks[head] * std::numbers::log2e_v<float>, 1});
    const float gain = 1 / total;
    auto* y = reinterpret_cast<Couple<X>*>(static_cast<X*>(attention.y) + at + column);
    y[0] = couple_of<X>(gain * sums.x, gain * sums.y);
    y[1] = couple_of<X>(gain * sums.z, gain * sums.w);
  }
};

/// The pages that positions from `first` to `last` see, in at most `splits` runs.
struct PageRuns {
  __device__ PageRuns(const Attention& attention, int first, int last, int splits)
      : begin(attention.first_seen(first) / kPageTokens),
        end(last / kPageTokens + 1),
        length(ceil_div(end - begin, splits)) {}

  __device__ int count() const { return ceil_div(end - begin, length); }

  int begin, end, length;
};

/// A warp merges the splits of one head of one single token.
template <class X>
__global__ void __launch_bounds__(kWarpSize)
    merging_kernel(const __grid_constant__ AttentionLaunch launch) {
  static_assert(kMaxHeadSize <= 4 * kWarpSize);
  const Attention& attention = launch.attention;
  const Heads& heads = attention.cache.heads;
  ptx::start_next_kernel();
  const Stretch stretch = attention.stretches[blockIdx.y];
  const int count = PageRuns(attention, stretch.position, stretch.position, launch.splits).count();
  const int head = blockIdx.x;
  const int pitch = partial_floats(heads.size);
  const float* first = static_cast<const float*>(attention.workspace) +
                       (blockIdx.y * heads.queries + head) * launch.splits * pitch;
  const int column = 4 * threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (column >= heads.size) return;
  Partial::merge<8>(first, pitch, count, heads.size, column)
      .template finish<X>(attention, head, (stretch.first * heads.queries + head) * heads.size,
                          column);
}

}  // namespace switchglu::cuda
