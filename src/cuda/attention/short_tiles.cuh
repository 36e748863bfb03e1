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

#include "cuda/attention/softmax.cuh"
#include "cuda/ops/groups.cuh"
#include "cuda/ptx/copy.cuh"
#include "ops/rope.h"

namespace switchglu::cuda {

struct ShortTilesParams {
  AttentionParams splits;
  RopeAppend append;
  int stages = 1;  ///< of each warp
};

struct ShortTilesShape {
  static constexpr int kMaxHeadDim = 128;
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
  static_assert(Shape::shared_bytes(kHeadDim, 1) <= 99 << 10, "every card has this much");

 public:
  __device__ ShortTileAttention(const ShortTilesParams& params, std::uint32_t shared)
      : params_(params), queries_(shared) {}

  __device__ __forceinline__ void run() {
    if (rows_ <= 0) return;
    if (is_clustered_) ptx::cluster_arrive();  // The others then know that this block has started.
    const int step = splits_ * Shape::kWarps * kKeys;
    int start = attention_.window_start(attention_.position_of(tile_, first_row_)) / kKeys * kKeys +
                (warp_ * splits_ + split_) * kKeys;
    for (int i = 0; i < params_.stages; ++i)
      load(stage(warp_, i), start + i * step, page_of(start + i * step));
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
    return queries_ + Shape::stages_start(kHeadDim) + (warp * params_.stages + index) * kStageBytes;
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
        ptx::cp_async_16(to + i * kStride, keys, i < count);
        ptx::cp_async_16(to + kValuesStart + i * kStride, keys + attention_.cache.tile_elements(),
                         i < count);
      }
    }
    ptx::cp_async_commit();
  }

  /// Half a warp takes each head of the queries, and of any new keys and values.
  __device__ __forceinline__ void rotate_heads() const {
    using Group = CooperativeLanes<kWarpSize / 2>;
    for (int at = 16 * threadIdx.x; at < Shape::partials_start(kHeadDim);
         at += 16 * Shape::kThreads)
      *ptx::shared<uint4>(queries_ + at) = make_uint4(0, 0, 0, 0);
    __syncthreads();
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
    ptx::pdl_wait();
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

  // These take the number of a row within the block.
  __device__ int token_of(int row) const {
    return tile_.first + (first_row_ + row) / heads_.group();
  }
  __device__ int head_of(int row) const { return attention_.head_of(kv_head_, first_row_ + row); }

  /// Block `row % splits` merges a row. Returns where it gathers that row's partials.
  __device__ float* gathered(int row) const {
    return ptx::shared<float>(queries_ + Shape::partials_start(kHeadDim)) +
           (row & -splits_) * kPartialFloats;
  }

  __device__ __forceinline__ void merge_warps() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_ / 4 + 8 * half;
      const float total = softmax_.total(half);
      float* to = ptx::shared<float>(stage(warp_, 0)) + row * kPartialFloats;
      if (row < rows_) softmax_.store_partial(half, total, to, kHeadDim, 0);
    }
    __syncthreads();
    if (is_clustered_) ptx::cluster_wait();
    if (column_ >= heads_.head_dim) return;
    for (int row = threadIdx.x / kRowThreads; row < rows_; row += Shape::kThreads / kRowThreads) {
      Partial all = Partial::merge<Shape::kWarps>(
          ptx::shared<float>(stage(0, 0)) + row * kPartialFloats, params_.stages * kStageBytes / 4,
          Shape::kWarps, kHeadDim, column_);
      if (is_clustered_) {
        float* to = ptx::in_cluster_block(gathered(row), row & (splits_ - 1));
        all.store(to + split_ * kPartialFloats, kHeadDim, column_);
      } else if (splits_ > 1) {
        const int number =
            ((token_of(row) - params_.splits.first_tile) * heads_.num_heads + head_of(row)) *
                splits_ +
            split_;
        all.store(params_.splits.partials + number * partial_floats(heads_.head_dim),
                  heads_.head_dim, column_);
      } else {
        all.finish<X>(attention_, token_of(row), head_of(row), column_);
      }
    }
  }

  __device__ __forceinline__ void merge_cluster() const {
    const int row = threadIdx.x / kRowThreads * splits_ + split_;
    ptx::cluster_arrive();
    const int token = token_of(row);
    const int head = head_of(row);
    ptx::cluster_wait();
    if (row >= rows_ || column_ >= heads_.head_dim) return;
    Partial::merge<Shape::kMaxClusterBlocks>(gathered(row), kPartialFloats, splits_, kHeadDim,
                                             column_)
        .template finish<X>(attention_, token, head, column_);
  }

  const ShortTilesParams& params_;
  const Attention& attention_ = params_.splits.attention;
  const Heads& heads_ = attention_.cache.heads;
  const std::uint32_t queries_;
  const std::uint32_t new_keys_ = queries_ + kWarpRows * kStride;
  const int splits_ = params_.splits.splits;  ///< a power of two in a cluster
  const bool is_clustered_ = splits_ > 1 && params_.splits.partials == nullptr;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int column_ = threadIdx.x % kRowThreads * 4;
  const int split_ = blockIdx.x % splits_;
  const int first_row_ = blockIdx.x / splits_ * kWarpRows;
  const int kv_head_ = blockIdx.y;
  const QueryTile tile_ = attention_.tiles[params_.splits.first_tile + blockIdx.z];
  const int rows_ = min(tile_.count * heads_.group() - first_row_, kWarpRows);
  Softmax softmax_{attention_, tile_, kv_head_, first_row_};
};

template <class X, int kHeadDim>
__global__ void __launch_bounds__(ShortTilesShape::kThreads, 2)
    short_tiles_kernel(const __grid_constant__ ShortTilesParams params) {
  extern __shared__ __align__(128) std::byte short_tiles_stages[];
  ptx::pdl_trigger();
  ShortTileAttention<X, kHeadDim>(params, ptx::shared_address(short_tiles_stages)).run();
}

}  // namespace switchglu::cuda
