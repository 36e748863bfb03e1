// FlashAttention over the paged KV cache, on `mma.sync`. A block owns some rows of a query tile
// that share a KV head, and walks their pages. One page's keys arrive while the last one's values
// are multiplied, and its values while its keys are.
//
//   prefill: 64 rows       keys ->            decode: 16 rows    keys ->
//            rows  |     warp 0     |                 rows  | w0 | w1 | w2 | w3 |
//              |   |      ...       |
//              v   |     warp 3     |         Flash-decoding also splits a token's pages among
//                                             blocks, and a second kernel merges the splits.
//
// A position that a row does not see adds exactly nothing, so a prefill block's bits do not depend
// on the batch.

#include <algorithm>
#include <cfloat>
#include <numbers>

#include "cuda/operators.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "ops/attention.h"

namespace switchglu::cuda {

namespace {
/// A *partial* is a row's attention over some of its positions: the head's unnormalized outputs,
/// and then the largest logit and the sum of the exponentials.
constexpr int partial_floats(int head_dim) { return head_dim + 4; }

struct AttentionParams {
  Attention attention;
  int first_tile = 0;
  int splits = 1;
  float* partials = nullptr;  ///< [tile][head][split], where there are several splits
};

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

  /// Adds the sink, normalizes, and writes the head, which starts at `at` in y.
  template <class X>
  __device__ void finish(const Attention& attention, int head, int at, int column) {
    if (attention.sinks != nullptr)
      add({{}, attention.sinks[head] * std::numbers::log2e_v<float>, 1});
    const float inverse = 1 / total;
    auto* y = reinterpret_cast<Packed2<X>*>(static_cast<X*>(attention.y) + at + column);
    y[0] = pack2<X>(inverse * sums.x, inverse * sums.y);
    y[1] = pack2<X>(inverse * sums.z, inverse * sums.w);
  }
};

/// The pages that positions from `first` to `last` see, in at most `splits` runs.
struct PageSplits {
  __device__ PageSplits(const Attention& attention, int first, int last, int splits)
      : begin(attention.window_start(first) / kPageTokens),
        end(last / kPageTokens + 1),
        length(ceil_div(end - begin, splits)) {}

  __device__ int count() const { return ceil_div(end - begin, length); }

  int begin, end, length;
};

/// A warp merges the splits of one head of one decoding token.
template <class X>
__global__ void __launch_bounds__(kWarpSize)
    merge_kernel(const __grid_constant__ AttentionParams params) {
  static_assert(kMaxHeadDim <= 4 * kWarpSize);
  const Attention& attention = params.attention;
  const Heads& heads = attention.cache.heads;
  ptx::pdl_trigger();
  const QueryTile tile = attention.tiles[blockIdx.y];
  const int count = PageSplits(attention, tile.position, tile.position, params.splits).count();
  const int head = blockIdx.x;
  const int stride = partial_floats(heads.head_dim);
  const float* first =
      params.partials + (blockIdx.y * heads.num_heads + head) * params.splits * stride;
  const int column = 4 * threadIdx.x;
  ptx::pdl_wait();
  if (column >= heads.head_dim) return;
  Partial::merge<8>(first, stride, count, heads.head_dim, column)
      .template finish<X>(attention, head, (tile.first * heads.num_heads + head) * heads.head_dim,
                          column);
}

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;
inline constexpr int kWarpRows = 16;

/// One block. `kHeadDim` is the model's, or the next larger one that has a kernel.
template <class X, int kHeadDim, bool kIsDecode>
class FlashAttention {
  static constexpr int kKeyWarps = kIsDecode ? kAttentionWarps : 1;
  static constexpr int kWarpKeys = kPageTokens / kKeyWarps;
  static constexpr int kChunkColumns = 16 / sizeof(X);
  static constexpr int kStride = (kHeadDim + 8) * sizeof(X);  // spreads eight tokens over all banks
  static constexpr int kTileBytes = kPageTokens * kStride;

 public:
  static constexpr int kRows = kAttentionWarps / kKeyWarps * kWarpRows;
  /// The partials take the tiles' place.
  static constexpr int kSharedBytes = 2 * kTileBytes;
  static_assert(kAttentionWarps * kWarpRows * partial_floats(kHeadDim) * 4 <= kSharedBytes);

  __device__ FlashAttention(const AttentionParams& params, std::uint32_t shared)
      : params_(params), keys_(shared), values_(shared + kTileBytes) {}

  __device__ __forceinline__ void run() {
    if (first_row_ >= rows_) return;
    const PageSplits page_splits(attention_, attention_.position_of(tile_, first_row_),
                                 last_position_, params_.splits);
    const int begin = page_splits.begin + split_ * page_splits.length;
    const int end = min(begin + page_splits.length, page_splits.end);
    if (begin >= end) return;
    const int* pages = attention_.pages + tile_.page_table;
    int page = pages[begin];
    if (kIsDecode && begin + warp_ < end) prefetch_page(pages[begin + warp_], begin + warp_);
    ptx::pdl_wait();

    load_page(keys_, attention_.cache.keys<X>(page, kv_head_), begin);
    load_page(values_, attention_.cache.values<X>(page, kv_head_), begin);
    load_queries();
#pragma unroll 1
    for (int number = begin; number < end; ++number) {
      const bool has_next = number + 1 < end;
      if (has_next) page = pages[number + 1];
      float logits[kWarpKeys / 8][4] = {};
      wait_for_page();
      multiply_keys(logits);
      __syncthreads();
      load_page(keys_, has_next ? attention_.cache.keys<X>(page, kv_head_) : nullptr, number + 1);
      online_softmax(logits, number * kPageTokens + first_key_);
      wait_for_page();
      multiply_values(logits);
      __syncthreads();
      load_page(values_, has_next ? attention_.cache.values<X>(page, kv_head_) : nullptr,
                number + 1);
    }
    store_partials();
    __syncthreads();
    write_rows();
  }

 private:
  /// Prefetches a page's keys and values to the L2 cache.
  __device__ void prefetch_page(int page, int number) const {
    const int bytes =
        min(last_position_ + 1 - number * kPageTokens, kPageTokens) * head_dim_ * sizeof(X);
    ptx::prefetch_l2(attention_.cache.keys<X>(page, kv_head_), bytes);
    ptx::prefetch_l2(attention_.cache.values<X>(page, kv_head_), bytes);
  }

  /// Loads page `number`'s keys or values, unless `tile` is null. Zeros stand for whatever the rows
  /// cannot see yet.
  __device__ __forceinline__ void load_page(std::uint32_t to, const X* tile, int number) const {
    constexpr int kChunks = kHeadDim / kChunkColumns;
    const int column = threadIdx.x % kChunks * kChunkColumns;
    const int tokens = column < head_dim_ ? last_position_ + 1 - number * kPageTokens : 0;
    if (tile != nullptr) {
#pragma unroll
      for (int i = 0; i < kPageTokens; i += kAttentionThreads / kChunks) {
        const int token = i + threadIdx.x / kChunks;
        ptx::cp_async_16(to + token * kStride + column * sizeof(X),
                         tile + token * head_dim_ + column, token < tokens);
      }
    }
    ptx::cp_async_commit();
  }

  /// Waits for the older of the two loads that are in flight.
  __device__ static void wait_for_page() {
    ptx::cp_async_wait<1>();
    __syncthreads();
  }

  /// This lane's two rows are g and g + 8 of its warp's. The last stands in for any past it.
  __device__ int my_row(int half) const {
    return min(first_row_ + (kIsDecode ? 0 : warp_ * kWarpRows) + lane_ / 4 + 8 * half, rows_ - 1);
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      positions_[half] = attention_.position_of(tile_, my_row(half));
      const X* row = static_cast<const X*>(attention_.queries) +
                     attention_.row_offset(tile_, kv_head_, my_row(half));
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) {
        // Columns past the head meet zeros.
        queries_[2 * i + half] =
            reinterpret_cast<const Packed2<X>*>(row + min(8 * i, head_dim_ - 8))[lane_ % 4];
      }
    }
  }

  __device__ __forceinline__ void multiply_keys(float (&logits)[kWarpKeys / 8][4]) const {
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 32) {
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
        mma(logits[tile], queries_ + column / 4, keys);
        mma(logits[tile], queries_ + column / 4 + 4, keys + 2);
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
      for (int i = 0; i < kHeadDim / 4; ++i) accumulators_[i / 2][2 * half + i % 2] *= rescale;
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
      for (int column = 0; column < kHeadDim; column += 16) {
        const std::uint32_t at = values_ + (first_key_ + key) * kStride + column * sizeof(X);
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
      float total = row_sum_[half];
      total += __shfl_xor_sync(ptx::kFullMask, total, 1);
      total += __shfl_xor_sync(ptx::kFullMask, total, 2);
      if (lane_ % 4 == 0) to[kHeadDim / 2] = {row_max_[half], total};
    }
  }

  __device__ __forceinline__ void write_rows() const {
    constexpr int kRowThreads = kHeadDim / 4;
    const int column = threadIdx.x % kRowThreads * 4;
    const int rows = column < head_dim_ ? min(rows_ - first_row_, kRows) : 0;
#pragma unroll 2
    for (int row = threadIdx.x / kRowThreads; row < rows; row += kAttentionThreads / kRowThreads) {
      Partial all = Partial::merge<kKeyWarps>(partial(row), kWarpRows * partial_floats(kHeadDim),
                                              kKeyWarps, kHeadDim, column);
      const int head = attention_.head_of(kv_head_, first_row_ + row);
      if (!kIsDecode || params_.splits == 1) {
        all.finish<X>(attention_, head, attention_.row_offset(tile_, kv_head_, first_row_ + row),
                      column);
        continue;
      }
      const int number =
          (tile_number_ * attention_.cache.heads.num_heads + head) * params_.splits + split_;
      float* to = params_.partials + number * partial_floats(head_dim_);
      *reinterpret_cast<float4*>(to + column) = all.sums;
      if (column == 0) *reinterpret_cast<float2*>(to + head_dim_) = {all.top, all.total};
    }
  }

  const AttentionParams& params_;
  const Attention& attention_ = params_.attention;
  const std::uint32_t keys_, values_;
  const int head_dim_ = attention_.cache.heads.head_dim;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int first_key_ = kIsDecode ? warp_ * kWarpKeys : 0;
  // Later tiles see more pages, so they start first.
  const int tile_number_ = params_.first_tile + gridDim.z - 1 - blockIdx.z;
  const QueryTile tile_ = attention_.tiles[tile_number_];
  const int kv_head_ = blockIdx.y;
  const int split_ = kIsDecode ? blockIdx.x % params_.splits : 0;
  const int first_row_ = (kIsDecode ? blockIdx.x / params_.splits : blockIdx.x) * kRows;
  const int rows_ = tile_.count * attention_.cache.heads.group();
  const int last_position_ = attention_.position_of(tile_, min(first_row_ + kRows, rows_) - 1);

  Packed2<X> queries_[kHeadDim / 4];
  int positions_[2];
  float accumulators_[kHeadDim / 8][4] = {};
  float row_max_[2] = {-FLT_MAX, -FLT_MAX};
  float row_sum_[2] = {};
};

template <class X, int kHeadDim, bool kIsDecode>
__global__ void __launch_bounds__(kAttentionThreads, sizeof(X) == 2 ? 3 : 1)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) std::byte attention_tiles[];
  ptx::pdl_trigger();
  FlashAttention<X, kHeadDim, kIsDecode>(params, ptx::shared_address(attention_tiles)).run();
}

constexpr int kMaxSplits = 32;

struct AttentionKernel {
  KernelFn<AttentionParams> kernel;
  int rows;
  int shared_bytes;
};

template <bool kIsDecode>
AttentionKernel kernel_for(DType dtype, int head_dim) {
  return visit_float(dtype, [&]<class X>(X) {
    const auto of_size = []<int kHeadDim>(std::integral_constant<int, kHeadDim>) {
      using Block = FlashAttention<X, kHeadDim, kIsDecode>;
      return AttentionKernel{attention_kernel<X, kHeadDim, kIsDecode>, Block::kRows,
                             Block::kSharedBytes};
    };
    return head_dim <= kMaxHeadDim / 2 ? of_size(std::integral_constant<int, kMaxHeadDim / 2>())
                                       : of_size(std::integral_constant<int, kMaxHeadDim>());
  });
}

KernelFn<AttentionParams> merge_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return merge_kernel<X>; });
}

/// Bounds the decoding tokens times their splits, at enough blocks to fill the GPU. It cannot
/// depend on their positions, which a CUDA graph does not know.
int max_partials(const Attention& attention, const Gpu& gpu) {
  return 3 * gpu.sm_count / attention.cache.heads.num_kv_heads;
}

}  // namespace

std::size_t workspace_of(const Attention& op, const Gpu& gpu) {
  const Heads& heads = op.cache.heads;
  return sizeof(float) * max_partials(op, gpu) * heads.num_heads * partial_floats(heads.head_dim);
}

void launch(const Attention& op, const OpContext& context, const Gpu& gpu) {
  const Launcher launch{gpu, context.stream};
  const auto [heads, dtype, data] = op.cache;
  const int decode_tokens = context.batch_invariant ? 0 : op.decode_tokens;
  if (decode_tokens > 0) {
    const int splits = std::clamp(max_partials(op, gpu) / decode_tokens, 1, kMaxSplits);
    const AttentionParams arguments{
        .attention = op, .splits = splits, .partials = static_cast<float*>(context.workspace)};
    const auto [kernel, rows, shared_bytes] = kernel_for<true>(dtype, heads.head_dim);
    launch(kernel,
           {{ceil_div(heads.group(), rows) * splits, heads.num_kv_heads, decode_tokens},
            {kAttentionThreads},
            shared_bytes},
           arguments);
    if (splits > 1)
      launch(merge_kernel_for(dtype), {{heads.num_heads, decode_tokens}, {kWarpSize}}, arguments);
  }
  if (decode_tokens < op.tile_count) {
    const auto [kernel, rows, shared_bytes] = kernel_for<false>(dtype, heads.head_dim);
    const int tokens = op.decode_tokens == op.tile_count ? 1 : kPageTokens;
    launch(kernel,
           {{ceil_div(tokens * heads.group(), rows), heads.num_kv_heads,
             op.tile_count - decode_tokens},
            {kAttentionThreads},
            shared_bytes},
           AttentionParams{.attention = op, .first_tile = decode_tokens});
  }
}

void prepare_attention(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    for (const int size : {kMaxHeadDim / 2, kMaxHeadDim}) {
      prepare(kernel_for<true>(dtype, size).kernel, gpu);
      prepare(kernel_for<false>(dtype, size).kernel, gpu);
    }
    prepare(merge_kernel_for(dtype), gpu);
  }
}

}  // namespace switchglu::cuda
