#pragma once

// Flash-decoding for short tiles of 16-bit heads, with QK-norm, RoPE and the KV append fused in.
//
// A block owns 16 rows that share a KV head, and one split of the keys that the cache already has.
// Those are dealt in tiles of 16, first to the splits and then to their warps. Each warp is its own
// producer, and has its first tiles in flight before the PDL wait.
//
//                 cached keys ->                                     the step's own keys
//   split 0   | w0 |    |    | w1 |    |    | w2 | ...                     | w7 |
//   split 1   |    | w0 |    |    | w1 |    |    | ...
//   split 2   |    |    | w0 |    |    | w1 |    | ...
//
// Every block makes its own queries in shared memory, and split 0 also the new keys and values. The
// warps' partials are merged in shared memory. A few splits form a cluster, and merge theirs
// through distributed shared memory. More splits leave that to the merge kernel.
//
// With so few warps on an SM, each instruction after the PDL wait costs about 3 ns, and a division
// is 30 of them.

#include "cuda/attention/softmax.cuh"
#include "cuda/divisor.h"
#include "cuda/ops/groups.cuh"
#include "cuda/ptx/copy.cuh"
#include "ops/rope.h"

namespace switchglu::cuda {

struct ShortTilesParams {
  AttentionParams splits;
  RopeAppend append;
  Divisor group, split_count;
  int stages = 1;  ///< of each warp
};

struct ShortTilesShape {
  static constexpr int kMaxHeadDim = ShortTiles::kMaxHeadDim;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kKeys = ShortTiles::kMaxTokens;
  static constexpr int kMaxStages = 2;
  static constexpr int kMaxClusterBlocks = 8;

  /// The padding spreads eight rows over all banks.
  static constexpr int row_stride(int head_dim) { return 2 * (head_dim + 8); }
  /// A stage has a tile's keys and values. Before the stages lie the queries, a stage for the new
  /// keys, and the cluster's partials of the rows that this block merges.
  static constexpr int stage_bytes(int head_dim) { return 2 * kKeys * row_stride(head_dim); }
  static constexpr int partials_start(int head_dim) {
    return kWarpRows * row_stride(head_dim) + stage_bytes(head_dim);
  }
  static constexpr int stages_start(int head_dim) {
    return partials_start(head_dim) + kWarpRows * partial_floats(head_dim) * 4;
  }
  static constexpr int shared_bytes(int head_dim, int stages) {
    return stages_start(head_dim) + kWarps * stages * stage_bytes(head_dim);
  }
};

/// One block. `kHeadDim` is the model's, or the next larger one that has a kernel.
template <class X, int kHeadDim>
class ShortTileAttention {
  using Shape = ShortTilesShape;
  using Softmax = OnlineSoftmax<X, kHeadDim>;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kStride = Shape::row_stride(kHeadDim);
  static constexpr int kStageBytes = Shape::stage_bytes(kHeadDim);
  static constexpr int kValuesStart = kKeys * kStride;
  static constexpr int kPartialFloats = partial_floats(kHeadDim);
  static constexpr int kRowThreads = kHeadDim / 4;  // that merge a row
  static_assert(kWarpRows * kPartialFloats * 4 <= kStageBytes, "partials take a stage's place");
  static_assert(Shape::shared_bytes(kHeadDim, 1) < 98 << 10, "every card has this much");

 public:
  __device__ ShortTileAttention(const ShortTilesParams& params, std::uint32_t shared,
                                std::uint32_t barrier)
      : params_(params), queries_(shared), barrier_(barrier) {}

  __device__ __forceinline__ void run() {
    if (rows_ <= 0) return;
    const int step = splits_ * Shape::kWarps * kKeys;
    int start = attention_.window_start(position_of(0)) / kKeys * kKeys +
                (warp_ * splits_ + split_) * kKeys;
    for (int i = 0; i < params_.stages; ++i)
      load(stage(warp_, i), start + i * step, page_of(start + i * step));
    if (is_clustered_) expect_partials();
    rotate_heads();

#pragma unroll 1
    for (int index = 0; start < tile_.position; start += step) {
      const int refill = start + params_.stages * step;
      const int page = page_of(refill);
      ptx::cp_async_wait<Shape::kMaxStages - 1>(params_.stages - 1);
      __syncwarp();
      attend(stage(warp_, index), start, tile_.position);
      __syncwarp();
      load(stage(warp_, index), refill, page);
      index = index + 1 == params_.stages ? 0 : index + 1;
    }
    if (split_ == 0 && warp_ == Shape::kWarps - 1)
      attend(new_keys_, tile_.position, tile_.position + tile_.count);
    merge_warps();
    if (is_clustered_) merge_cluster();
  }

 private:
  __device__ std::uint32_t stage(int warp, int index) const {
    return queries_ + Shape::stages_start(kHeadDim) + (index * Shape::kWarps + warp) * kStageBytes;
  }

  __device__ int page_of(int position) const {
    return position < tile_.position ? attention_.pages[tile_.page_table + position / kPageTokens]
                                     : 0;
  }

  /// Starts to load the cached keys and values from position `start` on, if there are any. Zeros
  /// follow them.
  __device__ __forceinline__ void load(std::uint32_t to, int start, int page) const {
    constexpr int kChunks = kHeadDim / 8;
    if (start < tile_.position) {
      const int key = lane_ / kChunks;
      const int column = lane_ % kChunks * 8;
      const int count = column < heads_.head_dim ? tile_.position - start - key : 0;
      const X* from = attention_.cache.keys<X>(page, kv_head_) +
                      (start % kPageTokens + key) * heads_.head_dim + column;
      to += key * kStride + column * sizeof(X);
#pragma unroll
      for (int i = 0; i < kKeys; i += kWarpSize / kChunks) {
        const X* keys = from + i * heads_.head_dim;
        ptx::cp_async_16_once(to + i * kStride, keys, i < count);
        ptx::cp_async_16_once(to + kValuesStart + i * kStride,
                              keys + attention_.cache.tile_elements(), i < count);
      }
    }
    ptx::cp_async_commit();
  }

  /// Half a warp takes each head of the queries, and of any new keys and values.
  __device__ __forceinline__ void rotate_heads() const {
    using Group = CooperativeLanes<kWarpSize / 2>;
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < Shape::partials_start(kHeadDim);
         at += 16 * Shape::kThreads)
      *ptx::shared<uint4>(queries_ + at) = make_uint4(0, 0, 0, 0);
    __syncthreads();
    if (is_clustered_) ptx::cluster_wait();
    const int count = rows_ + (split_ == 0 ? 2 * tile_.count : 0);
#pragma unroll 1
    for (int i = threadIdx.x / Group::kSize; i < count; i += Shape::kThreads / Group::kSize) {
      const bool is_query = i < rows_;
      const int token = (i - rows_) / 2;
      const int is_value = (i - rows_) % 2;
      const RopeHead<Group, X, false, kHeadDim> head(
          params_.append, is_query ? token_of(i) : tile_.first + token,
          is_query ? head_of(i) : heads_.num_heads + is_value * heads_.num_kv_heads + kv_head_);
      X* staged = ptx::shared<X>(is_query ? queries_ + i * kStride
                                          : new_keys_ + is_value * kValuesStart + token * kStride);
      X* cached = head.destination();
      ptx::pdl_wait();
      head.run([&](int column, X value) {
        staged[column] = value;
        if (!is_query && first_row_ == 0) cached[column] = value;
      });
    }
    // Were the next GEMM to start while the last still runs, its blocks would be placed unevenly.
    ptx::pdl_wait_and_trigger();
    __syncthreads();
  }

  /// Adds the keys of a stage, which has those from position `start` on, but none from `end` on.
  __device__ __forceinline__ void attend(std::uint32_t keys, int start, int end) {
    const int halves = lane_ % 16 * kStride + lane_ / 16 * 16;
    float logits[kKeys / 8][4] = {};
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 16) {
      Packed2<X> queries[4], both[4];
      ptx::ldmatrix<4>(queries, queries_ + halves + column * sizeof(X));
      ptx::ldmatrix<4>(both, keys + (lane_ / 16 * 8 + lane_ % 8) * kStride + lane_ / 8 % 2 * 16 +
                                 column * sizeof(X));
      mma(logits[0], queries, both);
      mma(logits[1], queries, both + 2);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (start + i / 4 * 8 + lane_ % 4 * 2 + i % 2 >= end) logits[i / 4][i % 4] = -INFINITY;
    }
    softmax_.exponentiate(logits, start);
    softmax_.rescale();
    Packed2<X> probabilities[4];
    Softmax::round(probabilities, logits);
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 16) {
      Packed2<X> values[4];
      ptx::ldmatrix_trans(values, keys + kValuesStart + halves + column * sizeof(X));
      mma(softmax_.accumulators[column / 8], probabilities, values);
      mma(softmax_.accumulators[column / 8 + 1], probabilities, values + 2);
    }
  }

  // These take the number of a row within the block. The last stands in for any past it.
  __device__ int position_of(int row) const {
    return tile_.position + params_.group.quotient(first_row_ + min(row, rows_ - 1));
  }
  __device__ int token_of(int row) const {
    return tile_.first + params_.group.quotient(first_row_ + row);
  }
  __device__ int head_of(int row) const {
    return kv_head_ * params_.group.value + params_.group.remainder(first_row_ + row);
  }

  /// In a cluster, block `row % splits` merges a row. Returns where it gathers the row's partials.
  __device__ std::uint32_t gathered(int row) const {
    return queries_ + Shape::partials_start(kHeadDim) + (row & -splits_) * kPartialFloats * 4;
  }

  __device__ void expect_partials() const {
    if (threadIdx.x == 0) {
      const int partials = (rows_ - split_ + splits_ - 1) & -splits_;
      ptx::mbarrier_init(barrier_, 1);
      ptx::mbarrier_arrive_expect_tx(barrier_, partials * (kRowThreads + 1) * sizeof(float4));
    }
    __syncwarp();
    ptx::cluster_arrive();
  }

  __device__ __forceinline__ void merge_warps() const {
    const auto partial = [&](int warp, int row) {
      return ptx::shared<float>(stage(warp, 0)) + row * kPartialFloats;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows_) break;
      softmax_.store_partial(half, softmax_.total(half), partial(warp_, lane_ / 4 + 8 * half),
                             kHeadDim, 0);
    }
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads; row < rows_; row += Shape::kThreads / kRowThreads) {
      Partial all = Partial::merge<Shape::kWarps>(partial(0, row), kStageBytes / 4, Shape::kWarps,
                                                  kHeadDim, column_);
      if (is_clustered_) {
        const int owner = row & (splits_ - 1);
        const std::uint32_t to = gathered(row) + split_ * kPartialFloats * 4;
        ptx::store_in_cluster(owner, to + column_ * 4, all.sums, barrier_);
        if (column_ == 0)
          ptx::store_in_cluster(owner, to + kHeadDim * 4, {all.top, all.total}, barrier_);
      } else if (column_ >= heads_.head_dim) {
        return;
      } else if (splits_ > 1) {
        const int token = token_of(row) - params_.splits.first_tile;
        const int number = (token * heads_.num_heads + head_of(row)) * splits_ + split_;
        all.store(params_.splits.partials + number * partial_floats(heads_.head_dim),
                  heads_.head_dim, column_);
      } else {
        all.finish<X>(attention_, token_of(row), head_of(row), column_);
      }
    }
  }

  __device__ __forceinline__ void merge_cluster() const {
    const int row = threadIdx.x / kRowThreads * splits_ + split_;
    if (row >= rows_ || column_ >= heads_.head_dim) return;
    constexpr int kAll = Shape::kMaxClusterBlocks;
    const float* first = ptx::shared<float>(gathered(row));
    ptx::mbarrier_wait(barrier_, 0);
    Partial all = splits_ == kAll
                      ? Partial::merge<kAll>(first, kPartialFloats, kAll, kHeadDim, column_)
                      : Partial::merge<kAll / 2>(first, kPartialFloats, splits_, kHeadDim, column_);
    all.finish<X>(attention_, token_of(row), head_of(row), column_);
  }

  const ShortTilesParams& params_;
  const Attention& attention_ = params_.splits.attention;
  const Heads& heads_ = attention_.cache.heads;
  const std::uint32_t queries_;
  const std::uint32_t barrier_;  ///< on which the cluster's partials arrive
  const std::uint32_t new_keys_ = queries_ + kWarpRows * kStride;
  const int splits_ = params_.splits.splits;  ///< a power of two in a cluster
  const bool is_clustered_ = splits_ > 1 && params_.splits.partials == nullptr;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int column_ = threadIdx.x % kRowThreads * 4;
  const int split_ = params_.split_count.remainder(blockIdx.x);
  const int first_row_ = params_.split_count.quotient(blockIdx.x) * kWarpRows;
  const int kv_head_ = blockIdx.y;
  const QueryTile tile_ = attention_.tiles[params_.splits.first_tile + blockIdx.z];
  const int rows_ = min(tile_.count * params_.group.value - first_row_, kWarpRows);
  Softmax softmax_{attention_, position_of(lane_ / 4), position_of(lane_ / 4 + 8)};
};

template <class X, int kHeadDim>
__global__ void __launch_bounds__(ShortTilesShape::kThreads, 2)
    short_tiles_kernel(const __grid_constant__ ShortTilesParams params) {
  extern __shared__ __align__(128) std::byte short_tiles_stages[];
  __shared__ std::uint64_t barrier;
  ShortTileAttention<X, kHeadDim>(params, ptx::shared_address(short_tiles_stages),
                                  ptx::shared_address(&barrier))
      .run();
}

}  // namespace switchglu::cuda
