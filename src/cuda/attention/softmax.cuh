#pragma once

// What the FlashAttention kernels share: the online softmax, the merging of partials, and the
// writing of a row's result.

#include <cfloat>
#include <numbers>

#include "cuda/attention/params.h"
#include "cuda/ptx/mma.cuh"

namespace switchglu::cuda {

/// Multiplies `kPairs` pairs of a head's columns, which lie `kStep` apart, by any gates, and writes
/// them.
template <class X, int kStep, int kPairs>
__device__ __forceinline__ void write_pairs(const Attention& attention, int token, int head,
                                            int first_column, float2 (&values)[kPairs]) {
  const Heads& heads = attention.cache.heads;
  if (attention.gates.data != nullptr) {
    const auto* from = reinterpret_cast<const Packed2<X>*>(attention.gates_of<X>(token, head));
    Packed2<X> gates[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      gates[i] = from[min(first_column + i * kStep, heads.head_dim - 2) / 2];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 logits = gates[i].floats();
      values[i] = times(values[i], {ptx::sigmoid(logits.x), ptx::sigmoid(logits.y)});
    }
  }
  auto* to = reinterpret_cast<Packed2<X>*>(static_cast<X*>(attention.y) + first_column +
                                           (token * heads.num_heads + head) * heads.head_dim);
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (first_column + i * kStep < heads.head_dim)
      to[i * kStep / 2] = pack2<X>(values[i].x, values[i].y);
  }
}

/// Four columns of a partial. Logits are to base 2.
struct Partial {
  float4 sums{};
  float top = -FLT_MAX;
  float total = 0;

  __device__ static Partial load(const float* partial, int size, int column) {
    const float2 ends = *reinterpret_cast<const float2*>(partial + size);
    return {*reinterpret_cast<const float4*>(partial + column), ends.x, ends.y};
  }

  /// Merges from 1 to `kMax` partials that lie `stride` floats apart. It has no branch, so that all
  /// its loads are in flight together.
  template <int kMax>
  __device__ static Partial merge(const float* first, int stride, int count, int size, int column) {
    Partial each[kMax];
    Partial all;
#pragma unroll
    for (int i = 0; i < kMax; ++i) {
      each[i] = load(first + min(i, count - 1) * stride, size, column);
      all.top = fmaxf(all.top, each[i].top);
      if (i >= count) each[i].top = -INFINITY;
    }
#pragma unroll
    for (const Partial& one : each) all.add_lower(one);
    return all;
  }

  /// Adds a partial whose largest logit is no larger than this one's.
  __device__ void add_lower(const Partial& other) {
    const float factor = ptx::exp2(other.top - top);
    sums = {fmaf(factor, other.sums.x, sums.x), fmaf(factor, other.sums.y, sums.y),
            fmaf(factor, other.sums.z, sums.z), fmaf(factor, other.sums.w, sums.w)};
    total = fmaf(factor, other.total, total);
  }

  __device__ void add(const Partial& other) {
    Partial both{{}, fmaxf(top, other.top)};
    both.add_lower(*this);
    both.add_lower(other);
    *this = both;
  }

  __device__ void store(float* partial, int size, int column) const {
    *reinterpret_cast<float4*>(partial + column) = sums;
    if (column == 0) *reinterpret_cast<float2*>(partial + size) = {top, total};
  }

  /// Adds the head's sink, and returns the normalized sums.
  __device__ float4 normalized(const Attention& attention, int head) {
    if (attention.sinks != nullptr)
      add({{}, attention.sinks[head] * std::numbers::log2e_v<float>, 1});
    const float inverse = __fdividef(1, total);
    return {inverse * sums.x, inverse * sums.y, inverse * sums.z, inverse * sums.w};
  }

  template <class X>
  __device__ void finish(const Attention& attention, int token, int head, int column) {
    const float4 values = normalized(attention, head);
    float2 pairs[] = {{values.x, values.y}, {values.z, values.w}};
    write_pairs<X, 2>(attention, token, head, column, pairs);
  }
};

/// The tiles of `keys` keys that positions from `first` to `last` see, in at most `splits` runs.
struct KeySplits {
  __device__ KeySplits(const Attention& attention, int first, int last, int keys, int splits)
      : begin(attention.window_start(first) / keys),
        end(last / keys + 1),
        length(ceil_div(end - begin, splits)) {}

  __device__ int count() const { return ceil_div(end - begin, length); }

  int begin, end, length;
};

inline constexpr int kWarpRows = 16;

/// A lane's two of a warp's rows, g and g + 8, as MMA fragments have them. `kColumns` of a head are
/// the warp's.
template <class X, int kColumns>
class OnlineSoftmax {
 public:
  float accumulators[kColumns / 8][4] = {};
  float row_max[2] = {-FLT_MAX, -FLT_MAX};

  /// This one cannot `read_queries`.
  __device__ OnlineSoftmax(const Attention& attention, int first_position, int second_position)
      : attention_(attention), positions_{first_position, second_position} {}

  /// The warp's rows of the tile start at `first_row`. The last stands in for any past it.
  __device__ OnlineSoftmax(const Attention& attention, const QueryTile& tile, int kv_head,
                           int first_row)
      : attention_(attention) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + lane_index() / 4 + 8 * half,
                          tile.count * attention.cache.heads.group() - 1);
      positions_[half] = attention.position_of(tile, row);
      queries_[half] =
          static_cast<const X*>(attention.queries) + attention.row_offset(tile, kv_head, row);
    }
  }

  /// Reads the A fragments of `kCount` columns of the queries. Those past the head meet zeros.
  template <int kCount>
  __device__ __forceinline__ void read_queries(Packed2<X>* to, int column) const {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const X* from =
          queries_[i % 2] + min(column + i / 2 * 8, attention_.cache.heads.head_dim - 8);
      to[i] = reinterpret_cast<const Packed2<X>*>(from)[lane_index() % 4];
    }
  }

  /// Turns the logits of the positions from `start` on into unnormalized probabilities. `rescale`
  /// has to follow, before their values are added.
  template <int kTiles>
  __device__ __forceinline__ void exponentiate(float (&logits)[kTiles][4], int start) {
    const auto for_each = [&](int half, const auto& visit) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i)
        visit(logits[i / 2][2 * half + i % 2], i / 2 * 8 + i % 2);
    };
    const int first = start + lane_index() % 4 * 2;
    if (positions_[0] - first < 8 * kTiles || positions_[1] - first >= attention_.window) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        for_each(half, [&](float& logit, int key) {
          if (static_cast<unsigned>(positions_[half] - first - key) >= attention_.window)
            logit = -INFINITY;
        });
      }
    }
    const float scale = attention_.scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -INFINITY;
      for_each(half, [&](float logit, int /*key*/) { top = fmaxf(top, logit); });
      top = fmaxf(top, __shfl_xor_sync(ptx::kFullMask, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ptx::kFullMask, top, 2));
      top = fmaxf(top * scale, row_max[half]);

      factors_[half] = ptx::exp2(row_max[half] - top);
      row_max[half] = top;
      row_sums_[half] *= factors_[half];
      for_each(half, [&](float& logit, int /*key*/) {
        logit = ptx::exp2(fmaf(logit, scale, -top));
        row_sums_[half] += logit;
      });
    }
  }

  /// Takes the accumulators to the rows' new maxima.
  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) accumulators[i / 4][i % 4] *= factors_[i % 4 / 2];
  }

  /// Rounds the probabilities of 16 keys to an A fragment.
  __device__ __forceinline__ static void round(Packed2<X>* to, const float (*probabilities)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[i] = pack2<X>(probabilities[i / 2][i % 2 * 2], probabilities[i / 2][i % 2 * 2 + 1]);
  }

  /// Returns the sum of a row's probabilities. A whole warp calls this.
  __device__ float total(int half) const {
    float sum = row_sums_[half];
    sum += __shfl_xor_sync(ptx::kFullMask, sum, 1);
    return sum + __shfl_xor_sync(ptx::kFullMask, sum, 2);
  }

  /// Normalizes a row that has seen all of its keys, and writes the columns from `first_column` on.
  __device__ __forceinline__ void write(int half, float total, int token, int head,
                                        int first_column) const {
    const float factor = Partial{{1, 1, 1, 1}, row_max[half], total}.normalized(attention_, head).x;
    float2 values[kColumns / 8];
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i)
      values[i] = {factor * accumulators[i][2 * half], factor * accumulators[i][2 * half + 1]};
    write_pairs<X, 8>(attention_, token, head, first_column + lane_index() % 4 * 2, values);
  }

  /// Stores a row's columns from `first_column` on in a partial of `size` columns.
  __device__ __forceinline__ void store_partial(int half, float total, float* partial, int size,
                                                int first_column) const {
    const int column = first_column + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      if (column + 8 * i >= size) continue;
      *reinterpret_cast<float2*>(partial + column + 8 * i) = {accumulators[i][2 * half],
                                                              accumulators[i][2 * half + 1]};
    }
    if (column == 0) *reinterpret_cast<float2*>(partial + size) = {row_max[half], total};
  }

 private:
  const Attention& attention_;
  int positions_[2];
  const X* queries_[2];
  float row_sums_[2] = {};  ///< of this lane's keys
  float factors_[2] = {};
};

}  // namespace switchglu::cuda
