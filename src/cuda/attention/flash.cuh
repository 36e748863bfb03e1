#pragma once

// FlashAttention over the paged KV cache, on `mma.sync`. A block owns some rows that share a KV
// head, and walks their keys a tile at a time. One tile's keys arrive while the last one's values
// are multiplied, and its values while its keys are.
//
//   prefill: 64 rows       keys ->            decode: 16 rows    keys ->
//            rows  |     warp 0     |                 rows  | w0 | w1 | w2 | w3 |
//              |   |      ...       |
//              v   |     warp 3     |         Flash-decoding also splits a token's tiles among
//                                             blocks, and a second kernel merges the splits.
//
// A tile is a page, or part of one for heads of more than 128 columns. The warps of such *wide*
// heads divide the result's columns rather than the keys, and each computes all of its rows'
// logits.
//
// Indexed attention takes a form of the decoding kernel for every token past its budget, which
// gathers only the selected keys and values.
//
// A position that a row does not see adds exactly nothing, so a prefill block's bits do not depend
// on the batch.

#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda {

/// The last is the decoding kernel on selected keys.
enum class AttentionKind : std::uint8_t { kPrefill, kDecode, kGather };

/// `kHeadDim` is the model's, or the next larger one that has a kernel.
template <class X, int kHeadDim, AttentionKind kKind>
struct AttentionShape {
  static constexpr bool kIsDecode = kKind != AttentionKind::kPrefill;
  static constexpr bool kIsWide = kHeadDim > 128;
  static constexpr int kRowWarps = kIsDecode ? 1 : 4;
  static constexpr int kKeyWarps = kIsDecode && !kIsWide ? 4 : 1;
  /// A lane has registers for the accumulators of 256 columns.
  static constexpr int kColumnWarps = kIsDecode && kIsWide ? 4 : std::max(kHeadDim / 256, 1);
  static constexpr int kThreads = kRowWarps * kKeyWarps * kColumnWarps * kWarpSize;
  static constexpr int kBlocksPerSm = sizeof(X) == 2 && !kIsWide ? 3 : 1;

  static constexpr int kRows = kRowWarps * kWarpRows;
  static constexpr int kHeadBytes = kHeadDim * sizeof(X);
  static constexpr int kKeys = kIsWide ? std::max(16384 / kHeadBytes, 16) : kPageTokens;
  static constexpr int kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kWarpColumns = kHeadDim / kColumnWarps;

  /// The queries stay in registers, or for wide heads in shared memory. float32 need not be quick,
  /// and reads those from global memory for each tile.
  static constexpr bool kKeepsQueries = !kIsWide;
  static constexpr bool kStagesQueries = !kKeepsQueries && sizeof(X) == 2;

  static constexpr int kStride = (kHeadDim + 8) * sizeof(X);  // spreads eight tokens over all banks
  static constexpr int kTileBytes = kKeys * kStride;
  static constexpr int kSharedBytes = 2 * kTileBytes + (kStagesQueries ? kRows * kStride : 0);
  static_assert(kSharedBytes <= 99 << 10, "every card has this much");
  /// The partials take the tiles' place.
  static_assert(kIsWide ||
                kThreads / kWarpSize * kWarpRows * partial_floats(kHeadDim) * 4 <= kSharedBytes);
};

/// One block.
template <class X, int kHeadDim, AttentionKind kKind>
class FlashAttention {
  using Shape = AttentionShape<X, kHeadDim, kKind>;
  static constexpr bool kIsDecode = Shape::kIsDecode, kGathers = kKind == AttentionKind::kGather;
  static constexpr int kKeys = Shape::kKeys, kWarpKeys = Shape::kWarpKeys;
  static constexpr int kRows = Shape::kRows, kStride = Shape::kStride;
  static constexpr int kWarpColumns = Shape::kWarpColumns;
  using Softmax = OnlineSoftmax<X, kWarpColumns>;
  static constexpr int kChunkColumns = 16 / sizeof(X);
  static constexpr int kChunks = kHeadDim / kChunkColumns;

 public:
  __device__ FlashAttention(const AttentionParams& params, std::uint32_t shared)
      : params_(params), keys_(shared), values_(shared + Shape::kTileBytes) {}

  __device__ __forceinline__ void run() {
    // All of a launch's blocks may have nothing to do, and one of them has to wait.
    if (belongs_to_other_kernel()) return ptx::pdl_wait();
    if (first_row_ >= rows_) return;
    const KeySplits splits(attention_, attention_.position_of(tile_, first_row_), last_position_,
                           kKeys, params_.splits);
    const int begin = splits.begin + split_ * splits.length;
    const int end = min(begin + splits.length, splits.end);
    if (begin >= end) return;
    const X* keys = keys_of(begin);
    if (kKind == AttentionKind::kDecode && begin + warp_ < end) prefetch_tile(begin + warp_);
    ptx::pdl_wait();

    if constexpr (Shape::kStagesQueries) stage_queries();
    load_tile(keys_, keys, begin, false);
    load_tile(values_, keys, begin, true);
    if constexpr (Shape::kKeepsQueries) softmax_.template read_queries<kHeadDim>(queries_, 0);
#pragma unroll 1
    for (int number = begin; number < end; ++number) {
      keys = number + 1 < end ? keys_of(number + 1) : nullptr;
      float logits[kWarpKeys / 8][4] = {};
      wait_for_tile();
      multiply_keys(logits);
      __syncthreads();
      load_tile(keys_, keys, number + 1, false);
      softmax_.exponentiate(logits, number * kKeys + first_key_);
      softmax_.rescale();
      wait_for_tile();
      multiply_values(logits);
      __syncthreads();
      load_tile(values_, keys, number + 1, true);
    }
    if constexpr (Shape::kIsWide) {
      write_accumulators();
    } else {
      store_partials();
      __syncthreads();
      write_rows();
    }
  }

 private:
  __device__ bool belongs_to_other_kernel() const {
    if (kKind == AttentionKind::kDecode) return false;
    const QueryTile& whole = attention_.tiles[tile_number_];
    const int last = whole.position + whole.count - 1;
    const bool is_dense = attention_.selection.packed_position(last) == last;
    return kGathers ? is_dense && params_.leaves_dense_tiles : !is_dense;
  }

  /// The gathering kernel takes one token, at its position among those that it sees.
  __device__ QueryTile own_tile() const {
    const QueryTile tile = attention_.tiles[tile_number_];
    if (!kGathers) return tile;
    const int token = blockIdx.x / params_.splits % params_.tile_tokens;
    return {tile.first + token, token < tile.count ? 1 : 0,
            attention_.selection.packed_position(tile.position + token), tile.page_table};
  }

  /// Returns where a tile's keys start. Its values lie a page's keys later.
  __device__ const X* keys_of(int number) const {
    constexpr int kPageTiles = kPageTokens / kKeys;
    const int page = attention_.pages[tile_.page_table + number / kPageTiles];
    return attention_.cache.keys<X>(page, kv_head_) + number % kPageTiles * kKeys * head_dim_;
  }

  /// Prefetches a tile's keys and values to the L2 cache.
  __device__ void prefetch_tile(int number) const {
    const int bytes = min(last_position_ + 1 - number * kKeys, kKeys) * head_dim_ * sizeof(X);
    const X* keys = keys_of(number);
    ptx::prefetch_l2(keys, bytes);
    ptx::prefetch_l2(keys + attention_.cache.tile_elements(), bytes);
  }

  /// Starts to load `count` rows of a head, and zeros for the rest of `kCount` and of their
  /// columns.
  template <int kCount, class RowOf>
  __device__ __forceinline__ void load_rows(std::uint32_t to, int count,
                                            const RowOf& row_of) const {
    const int column = threadIdx.x % kChunks * kChunkColumns;
#pragma unroll
    for (int i = 0; i < kCount; i += Shape::kThreads / kChunks) {
      const int row = i + threadIdx.x / kChunks;
      ptx::cp_async_16(to + row * kStride + column * sizeof(X), row_of(row) + column,
                       row < count && column < head_dim_);
    }
  }

  /// Loads tile `number`'s keys or values, unless `keys` is null. Zeros stand for whatever the rows
  /// cannot see yet.
  __device__ __forceinline__ void load_tile(std::uint32_t to, const X* keys, int number,
                                            bool is_values) const {
    const int count = last_position_ + 1 - number * kKeys;
    const int skipped = is_values ? attention_.cache.tile_elements() : 0;
    if (keys != nullptr && kGathers) {
      load_rows<kKeys>(to, count, [&](int row) {
        const int place =
            attention_.selection.place(tile_.first, number * kKeys + min(row, count - 1));
        return attention_.cache.keys<X>(place / kPageTokens, kv_head_) + skipped +
               place % kPageTokens * head_dim_;
      });
    } else if (keys != nullptr) {
      load_rows<kKeys>(to, count, [&](int row) { return keys + skipped + row * head_dim_; });
    }
    ptx::cp_async_commit();
  }

  /// Waits for the older of the two loads that are in flight.
  __device__ static void wait_for_tile() {
    ptx::cp_async_wait<1>();
    __syncthreads();
  }

  __device__ const X* query_of(int row) const {
    return static_cast<const X*>(attention_.queries) + attention_.row_offset(tile_, kv_head_, row);
  }

  __device__ std::uint32_t staged_queries() const { return values_ + Shape::kTileBytes; }

  /// They arrive with the first keys.
  __device__ __forceinline__ void stage_queries() const {
    load_rows<kRows>(staged_queries(), kRows,
                     [&](int row) { return query_of(min(first_row_ + row, rows_ - 1)); });
  }

  __device__ __forceinline__ void multiply_keys(float (&logits)[kWarpKeys / 8][4]) {
#pragma unroll(Shape::kKeepsQueries || Shape::kStagesQueries ? kHeadDim / 32 : 1)
    for (int column = 0; column < kHeadDim; column += 32) {
      Packed2<X>* queries = queries_ + (Shape::kKeepsQueries ? column / 4 : 0);
      if constexpr (Shape::kStagesQueries) {
        const std::uint32_t at = staged_queries() + (warp_row_ + lane_ % 16) * kStride +
                                 (column + lane_ / 16 * 8) * sizeof(X);
        ptx::ldmatrix<4>(queries, at);
        ptx::ldmatrix<4>(queries + 4, at + 16 * sizeof(X));
      } else if constexpr (!Shape::kKeepsQueries) {
        softmax_.template read_queries<32>(queries, column);
      }
#pragma unroll
      for (int tile = 0; tile < kWarpKeys / 8; ++tile) {
        const std::uint32_t at = keys_ + (first_key_ + 8 * tile) * kStride + column * sizeof(X);
        Packed2<X> keys[4];
        if constexpr (sizeof(X) == 2) {
          ptx::ldmatrix<4>(keys, at + lane_ % 8 * kStride + lane_ / 8 * 16);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            keys[i] = ptx::shared<Packed2<X>>(at + lane_ / 4 * kStride)[4 * i + lane_ % 4];
        }
        mma(logits[tile], queries, keys);
        mma(logits[tile], queries + 4, keys + 2);
      }
    }
  }

  __device__ __forceinline__ void multiply_values(const float (&weights)[kWarpKeys / 8][4]) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Packed2<X> rounded[4];
      Softmax::round(rounded, weights + key / 8);
#pragma unroll
      for (int column = 0; column < kWarpColumns; column += 16) {
        const std::uint32_t at =
            values_ + (first_key_ + key) * kStride + (first_column_ + column) * sizeof(X);
        Packed2<X> values[4];
        if constexpr (sizeof(X) == 2) {
          ptx::ldmatrix_trans(values, at + lane_ % 16 * kStride + lane_ / 16 * 16);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const X* from =
                ptx::shared<X>(at + (i % 2 * 8 + lane_ % 4 * 2) * kStride) + i / 2 * 8 + lane_ / 4;
            values[i] = {from[0], from[kStride / sizeof(X)]};
          }
        }
        accumulate(softmax_.accumulators[column / 8], rounded, values);
        accumulate(softmax_.accumulators[column / 8 + 1], rounded, values + 2);
      }
    }
  }

  /// An MMA truncates its sum. Over a long context that bias would show in float32, so there the
  /// sum stays outside of it.
  __device__ __forceinline__ static void accumulate(float (&sums)[4], const Packed2<X>* weights,
                                                    const Packed2<X>* values) {
    if constexpr (sizeof(X) == 2) {
      mma(sums, weights, values);
    } else {
      float terms[4] = {};
      mma(terms, weights, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += terms[i];
    }
  }

  __device__ float* partial(int row) const {
    return ptx::shared<float>(keys_) + row * partial_floats(kHeadDim);
  }

  __device__ __forceinline__ void store_partials() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_.store_partial(half, softmax_.total(half),
                             partial(warp_ * kWarpRows + lane_ / 4 + 8 * half), kHeadDim, 0);
    }
  }

  __device__ int token_of(int row) const {
    return tile_.first + row / attention_.cache.heads.group();
  }
  __device__ bool is_split() const { return kIsDecode && params_.splits > 1; }

  /// Returns where this split of a head goes in global memory.
  __device__ float* split_of(int head) const {
    const int number =
        (tile_number_ * attention_.cache.heads.num_heads + head) * params_.splits + split_;
    return params_.partials + number * partial_floats(head_dim_);
  }

  __device__ __forceinline__ void write_rows() const {
    constexpr int kRowThreads = kHeadDim / 4;
    const int column = threadIdx.x % kRowThreads * 4;
    const int rows = column < head_dim_ ? min(rows_ - first_row_, kRows) : 0;
#pragma unroll 2
    for (int row = threadIdx.x / kRowThreads; row < rows; row += Shape::kThreads / kRowThreads) {
      Partial all = Partial::merge<Shape::kKeyWarps>(
          partial(row), kWarpRows * partial_floats(kHeadDim), Shape::kKeyWarps, kHeadDim, column);
      const int head = attention_.head_of(kv_head_, first_row_ + row);
      is_split() ? all.store(split_of(head), head_dim_, column)
                 : all.finish<X>(attention_, token_of(first_row_ + row), head, column);
    }
  }

  /// A wide head's warps have nothing to merge, so they write from their registers.
  __device__ __forceinline__ void write_accumulators() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax_.total(half);
      const int row = first_row_ + warp_row_ + lane_ / 4 + 8 * half;
      if (row >= rows_) continue;
      const int head = attention_.head_of(kv_head_, row);
      is_split() ? softmax_.store_partial(half, total, split_of(head), head_dim_, first_column_)
                 : softmax_.write(half, total, token_of(row), head, first_column_);
    }
  }

  const AttentionParams& params_;
  const Attention& attention_ = params_.attention;
  const std::uint32_t keys_, values_;
  const int head_dim_ = attention_.cache.heads.head_dim;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int warp_row_ = warp_ % Shape::kRowWarps * kWarpRows;
  const int first_key_ = warp_ % Shape::kKeyWarps * kWarpKeys;
  const int first_column_ = Shape::kColumnWarps > 1 ? warp_ / Shape::kRowWarps * kWarpColumns : 0;
  // Later tiles see more keys, so they start first.
  const int tile_number_ = params_.first_tile + gridDim.z - 1 - blockIdx.z;
  const QueryTile tile_ = own_tile();
  const int kv_head_ = blockIdx.y;
  const int split_ = kIsDecode ? blockIdx.x % params_.splits : 0;
  const int first_row_ =
      (kIsDecode ? blockIdx.x / (params_.splits * params_.tile_tokens) : blockIdx.x) * kRows;
  const int rows_ = tile_.count * attention_.cache.heads.group();
  const int last_position_ = attention_.position_of(tile_, min(first_row_ + kRows, rows_) - 1);

  Packed2<X> queries_[Shape::kKeepsQueries ? kHeadDim / 4 : 8];
  /// Its divisions come ahead of the PDL wait.
  Softmax softmax_{attention_, tile_, kv_head_, first_row_ + warp_row_};
};

template <class X, int kHeadDim, AttentionKind kKind,
          class Shape = AttentionShape<X, kHeadDim, kKind>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) std::byte attention_tiles[];
  ptx::pdl_trigger();
  FlashAttention<X, kHeadDim, kKind>(params, ptx::shared_address(attention_tiles)).run();
}

}  // namespace switchglu::cuda
