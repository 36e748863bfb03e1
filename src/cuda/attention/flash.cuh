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
#include <cfloat>
#include <numbers>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "ops/attention.h"

namespace switchglu::cuda {

/// A *partial* is a row's attention over some of its positions: the head's unnormalized outputs,
/// and then the largest logit and the sum of the exponentials.
constexpr int partial_floats(int head_dim) { return head_dim + 4; }

struct AttentionParams {
  Attention attention;
  int first_tile = 0;
  // These are for the decoding kernel.
  int tile_tokens = 1;              ///< the most in a query tile, each of which has its own blocks
  bool leaves_dense_tiles = false;  ///< those within the indexer's budget, to the prefill kernel
  int splits = 1;
  int tile_keys = 0;
  float* partials = nullptr;  ///< [tile][head][split], where there are several splits
};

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

  /// Merges `count` partials that lie `stride` floats apart, with `kLoads` in flight.
  template <int kLoads>
  __device__ static Partial merge(const float* first, int stride, int count, int size, int column) {
    Partial all;
    for (int done = 0; done < count; done += kLoads) {
      float4 sums[kLoads];
      float2 ends[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float* one = first + min(done + i, count - 1) * stride;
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

  /// Adds the head's sink, and returns the normalized sums.
  __device__ float4 normalized(const Attention& attention, int head) {
    if (attention.sinks != nullptr)
      add({{}, attention.sinks[head] * std::numbers::log2e_v<float>, 1});
    const float inverse = 1 / total;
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
    find_rows();
    ptx::pdl_wait();

    if constexpr (Shape::kStagesQueries) stage_queries();
    load_tile(keys_, keys, begin, false);
    load_tile(values_, keys, begin, true);
    if constexpr (Shape::kKeepsQueries) read_queries<kHeadDim>(queries_, 0);
#pragma unroll 1
    for (int number = begin; number < end; ++number) {
      keys = number + 1 < end ? keys_of(number + 1) : nullptr;
      float logits[kWarpKeys / 8][4] = {};
      wait_for_tile();
      multiply_keys(logits);
      __syncthreads();
      load_tile(keys_, keys, number + 1, false);
      online_softmax(logits, number * kKeys + first_key_);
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

  /// This lane's two rows are g and g + 8 of its warp's. The last stands in for any past it.
  __device__ int my_row(int half) const {
    return min(first_row_ + warp_row_ + lane_ / 4 + 8 * half, rows_ - 1);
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

  /// Reads the A fragments of `kColumns` columns. Those past the head meet zeros.
  template <int kColumns>
  __device__ __forceinline__ void read_queries(Packed2<X>* to, int column) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const X* from = query_rows_[i % 2] + min(column + i / 2 * 8, head_dim_ - 8);
      to[i] = reinterpret_cast<const Packed2<X>*>(from)[lane_ % 4];
    }
  }

  /// Its divisions come ahead of the PDL wait.
  __device__ __forceinline__ void find_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      positions_[half] = attention_.position_of(tile_, my_row(half));
      query_rows_[half] = query_of(my_row(half));
    }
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
        read_queries<32>(queries, column);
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

  /// The online softmax turns the logits of the positions from `start` on into probabilities, and
  /// rescales the accumulators.
  __device__ __forceinline__ void online_softmax(float (&logits)[kWarpKeys / 8][4], int start) {
    const float scale = attention_.scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto for_each = [&](const auto& visit) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < kWarpKeys / 4; ++i)
          visit(logits[i / 2][2 * half + i % 2], i / 2 * 8 + i % 2);
      };
      const int ahead = positions_[half] - start - lane_ % 4 * 2;
      if (ahead < kWarpKeys || ahead >= attention_.window) {
        for_each([&](float& logit, int key) {
          if (static_cast<unsigned>(ahead - key) >= attention_.window) logit = -INFINITY;
        });
      }
      float top = -INFINITY;
      for_each([&](float logit, int /*key*/) { top = fmaxf(top, logit); });
      top = fmaxf(top, __shfl_xor_sync(ptx::kFullMask, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ptx::kFullMask, top, 2));
      top = fmaxf(top * scale, row_max_[half]);

      const float rescale = ptx::exp2(row_max_[half] - top);
      row_max_[half] = top;
      row_sum_[half] *= rescale;
      for_each([&](float& logit, int /*key*/) {
        logit = ptx::exp2(fmaf(logit, scale, -top));
        row_sum_[half] += logit;
      });
#pragma unroll
      for (int i = 0; i < kWarpColumns / 4; ++i) accumulators_[i / 2][2 * half + i % 2] *= rescale;
    }
  }

  __device__ __forceinline__ void multiply_values(const float (&weights)[kWarpKeys / 8][4]) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Packed2<X> rounded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* both = &weights[key / 8 + i / 2][i % 2 * 2];
        rounded[i] = pack2<X>(both[0], both[1]);
      }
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
        mma(accumulators_[column / 8], rounded, values);
        mma(accumulators_[column / 8 + 1], rounded, values + 2);
      }
    }
  }

  /// A whole warp calls this.
  __device__ float row_total(int half) const {
    float total = row_sum_[half];
    total += __shfl_xor_sync(ptx::kFullMask, total, 1);
    return total + __shfl_xor_sync(ptx::kFullMask, total, 2);
  }

  __device__ float* partial(int row) const {
    return ptx::shared<float>(keys_) + row * partial_floats(kHeadDim);
  }

  __device__ __forceinline__ void store_partials() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* to = reinterpret_cast<float2*>(partial(warp_ * kWarpRows + lane_ / 4 + 8 * half));
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i)
        to[4 * i + lane_ % 4] = {accumulators_[i][2 * half], accumulators_[i][2 * half + 1]};
      const float total = row_total(half);
      if (lane_ % 4 == 0) to[kHeadDim / 2] = {row_max_[half], total};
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
      if (!is_split()) {
        all.finish<X>(attention_, token_of(first_row_ + row), head, column);
        continue;
      }
      float* to = split_of(head);
      *reinterpret_cast<float4*>(to + column) = all.sums;
      if (column == 0) *reinterpret_cast<float2*>(to + head_dim_) = {all.top, all.total};
    }
  }

  /// A wide head's warps have nothing to merge, so they write from their registers.
  __device__ __forceinline__ void write_accumulators() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_total(half);
      const int row = first_row_ + warp_row_ + lane_ / 4 + 8 * half;
      if (row >= rows_) continue;
      const int head = attention_.head_of(kv_head_, row);
      const int column = first_column_ + lane_ % 4 * 2;
      const float factor =
          is_split() ? 1
                     : Partial{{1, 1, 1, 1}, row_max_[half], total}.normalized(attention_, head).x;
      float2 sums[kWarpColumns / 8];
#pragma unroll
      for (int i = 0; i < kWarpColumns / 8; ++i)
        sums[i] =
            times({accumulators_[i][2 * half], accumulators_[i][2 * half + 1]}, {factor, factor});
      if (!is_split()) {
        write_pairs<X, 8>(attention_, token_of(row), head, column, sums);
        continue;
      }
      float* to = split_of(head);
#pragma unroll
      for (int i = 0; i < kWarpColumns / 8; ++i) {
        if (column + 8 * i < head_dim_) *reinterpret_cast<float2*>(to + column + 8 * i) = sums[i];
      }
      if (column == 0) *reinterpret_cast<float2*>(to + head_dim_) = {row_max_[half], total};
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
  int positions_[2];
  const X* query_rows_[2];
  float accumulators_[kWarpColumns / 8][4] = {};
  float row_max_[2] = {-FLT_MAX, -FLT_MAX};
  float row_sum_[2] = {};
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
