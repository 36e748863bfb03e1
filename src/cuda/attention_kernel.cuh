#pragma once

// Attention with a running softmax. A block owns some rows of a stretch that share a head of keys,
// and goes through their pages: one page's keys arrive while the last one's values are multiplied,
// and its values while its keys are.
//
//   tall: 64 rows          keys ->            flat: 16 rows      keys ->
//            rows  |     warp 0     |                 rows  | w0 | w1 | w2 | w3 |
//              |   |      ...       |
//              v   |     warp 3     |         for single tokens, whose pages may also be *split*
//                                             among blocks
//
// Each warp leaves a *partial* for each of its rows, and those of one row are merged. A position
// that a row does not see adds exactly nothing, so a tall block's bits do not depend on the batch.

#include <cfloat>
#include <numbers>

#include "cuda/partial.cuh"

namespace switchglu::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;
inline constexpr int kWarpRows = 16;

/// `kSize` is the head's, or the next that has a kernel.
template <class X, int kSize, bool kIsFlat>
class Attender {
  static constexpr int kKeyWarps = kIsFlat ? kAttentionWarps : 1;
  static constexpr int kWarpKeys = kPageTokens / kKeyWarps;
  static constexpr int kPieceColumns = 16 / sizeof(X);
  static constexpr int kPitch = (kSize + 8) * sizeof(X);  // spreads eight tokens over all banks
  static constexpr int kTileBytes = kPageTokens * kPitch;

 public:
  static constexpr int kRows = kAttentionWarps / kKeyWarps * kWarpRows;
  /// The partials take the tiles' place.
  static constexpr int kSharedBytes = 2 * kTileBytes;
  static_assert(kAttentionWarps * kWarpRows * partial_floats(kSize) * 4 <= kSharedBytes);

  __device__ Attender(const AttentionLaunch& launch, std::uint32_t shared)
      : launch_(launch), keys_(shared), values_(shared + kTileBytes) {}

  __device__ __forceinline__ void run() {
    if (first_row_ >= rows_) return;
    const PageRuns runs(attention_, attention_.position_of(stretch_, first_row_), last_position_,
                        launch_.splits);
    const int begin = runs.begin + split_ * runs.length;
    const int end = min(begin + runs.length, runs.end);
    if (begin >= end) return;
    const int* pages = attention_.pages + stretch_.pages_at;
    int page = pages[begin];
    if (kIsFlat && begin + warp_ < end) warm_up(pages[begin + warp_], begin + warp_);
    ptx::wait_for_previous_kernel();

    fetch(keys_, attention_.cache.keys<X>(page, key_head_), begin);
    fetch(values_, attention_.cache.values<X>(page, key_head_), begin);
    load_queries();
#pragma unroll 1
    for (int number = begin; number < end; ++number) {
      const bool has_next = number + 1 < end;
      if (has_next) page = pages[number + 1];
      float logits[kWarpKeys / 8][4] = {};
      await_tile();
      multiply_keys(logits);
      __syncthreads();
      fetch(keys_, has_next ? attention_.cache.keys<X>(page, key_head_) : nullptr, number + 1);
      weigh(logits, number * kPageTokens + first_key_);
      await_tile();
      multiply_values(logits);
      __syncthreads();
      fetch(values_, has_next ? attention_.cache.values<X>(page, key_head_) : nullptr, number + 1);
    }
    leave_partials();
    __syncthreads();
    write_rows();
  }

 private:
  /// Only into the L2 cache, which the previous kernel's writes go through.
  __device__ void warm_up(int page, int number) const {
    const int bytes =
        min(last_position_ + 1 - number * kPageTokens, kPageTokens) * size_ * sizeof(X);
    ptx::prefetch_bulk(attention_.cache.keys<X>(page, key_head_), bytes);
    ptx::prefetch_bulk(attention_.cache.values<X>(page, key_head_), bytes);
  }

  /// Page `number`'s tile, unless it is null. Zeros stand for whatever the rows cannot see yet.
  __device__ __forceinline__ void fetch(std::uint32_t to, const X* tile, int number) const {
    constexpr int kPieces = kSize / kPieceColumns;
    const int column = threadIdx.x % kPieces * kPieceColumns;
    const int tokens = column < size_ ? last_position_ + 1 - number * kPageTokens : 0;
    if (tile != nullptr) {
#pragma unroll
      for (int i = 0; i < kPageTokens; i += kAttentionThreads / kPieces) {
        const int token = i + threadIdx.x / kPieces;
        ptx::copy_16(to + token * kPitch + column * sizeof(X), tile + token * size_ + column,
                     token < tokens);
      }
    }
    ptx::end_copies();
  }

  /// The older of the two that are on their way.
  __device__ static void await_tile() {
    ptx::wait_for_copies<1>();
    __syncthreads();
  }

  /// This lane's two rows are g and g + 8 of its warp's. The last stands in for any past it.
  __device__ int my_row(int half) const {
    return min(first_row_ + (kIsFlat ? 0 : warp_ * kWarpRows) + lane_ / 4 + 8 * half, rows_ - 1);
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      positions_[half] = attention_.position_of(stretch_, my_row(half));
      const X* row = static_cast<const X*>(attention_.queries) +
                     attention_.row_at(stretch_, key_head_, my_row(half));
#pragma unroll
      for (int i = 0; i < kSize / 8; ++i) {
        // Columns past the head meet zeros.
        queries_[2 * i + half] =
            reinterpret_cast<const Couple<X>*>(row + min(8 * i, size_ - 8))[lane_ % 4];
      }
    }
  }

  __device__ __forceinline__ void multiply_keys(float (&logits)[kWarpKeys / 8][4]) const {
#pragma unroll
    for (int column = 0; column < kSize; column += 32) {
#pragma unroll
      for (int tile = 0; tile < kWarpKeys / 8; ++tile) {
        const std::uint32_t at = keys_ + (first_key_ + 8 * tile) * kPitch + column * sizeof(X);
        Couple<X> keys[4];
        if constexpr (sizeof(X) == 2) {
          ptx::load_matrices<4>(keys, at + lane_ % 8 * kPitch + lane_ / 8 * 16);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            keys[i] = ptx::shared<Couple<X>>(at + lane_ / 4 * kPitch)[4 * i + lane_ % 4];
        }
        mma(logits[tile], queries_ + column / 4, keys);
        mma(logits[tile], queries_ + column / 4 + 4, keys + 2);
      }
    }
  }

  /// Turns the logits of the positions from `start` on into weights, and rescales the sums.
  __device__ __forceinline__ void weigh(float (&logits)[kWarpKeys / 8][4], int start) {
    const float scale = attention_.scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto for_each = [&](const auto& visit) SWITCHGLU_INLINED {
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
      top = fmaxf(top, __shfl_xor_sync(ptx::kWholeWarp, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ptx::kWholeWarp, top, 2));
      top = fmaxf(top * scale, tops_[half]);

      const float decay = ptx::exp2(tops_[half] - top);
      tops_[half] = top;
      totals_[half] *= decay;
      for_each([&](float& logit, int /*key*/) {
        logit = ptx::exp2(fmaf(logit, scale, -top));
        totals_[half] += logit;
      });
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) sums_[i / 2][2 * half + i % 2] *= decay;
    }
  }

  __device__ __forceinline__ void multiply_values(const float (&weights)[kWarpKeys / 8][4]) {
#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Couple<X> rounded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* both = &weights[key / 8 + i / 2][i % 2 * 2];
        rounded[i] = couple_of<X>(both[0], both[1]);
      }
#pragma unroll
      for (int column = 0; column < kSize; column += 16) {
        const std::uint32_t at = values_ + (first_key_ + key) * kPitch + column * sizeof(X);
        Couple<X> values[4];
        if constexpr (sizeof(X) == 2) {
          ptx::load_transposed(values, at + lane_ % 16 * kPitch + lane_ / 16 * 16);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const X* from =
                ptx::shared<X>(at + (i % 2 * 8 + lane_ % 4 * 2) * kPitch) + i / 2 * 8 + lane_ / 4;
            values[i] = {from[0], from[kPitch / sizeof(X)]};
          }
        }
        mma(sums_[column / 8], rounded, values);
        mma(sums_[column / 8 + 1], rounded, values + 2);
      }
    }
  }

  __device__ float* partial(int row) const {
    return ptx::shared<float>(keys_) + row * partial_floats(kSize);
  }

  __device__ __forceinline__ void leave_partials() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* to = reinterpret_cast<float2*>(partial(warp_ * kWarpRows + lane_ / 4 + 8 * half));
#pragma unroll
      for (int i = 0; i < kSize / 8; ++i)
        to[4 * i + lane_ % 4] = {sums_[i][2 * half], sums_[i][2 * half + 1]};
      float total = totals_[half];
      total += __shfl_xor_sync(ptx::kWholeWarp, total, 1);
      total += __shfl_xor_sync(ptx::kWholeWarp, total, 2);
      if (lane_ % 4 == 0) to[kSize / 2] = {tops_[half], total};
    }
  }

  __device__ __forceinline__ void write_rows() const {
    constexpr int kRowThreads = kSize / 4;
    const int column = threadIdx.x % kRowThreads * 4;
    const int rows = column < size_ ? min(rows_ - first_row_, kRows) : 0;
#pragma unroll 2
    for (int row = threadIdx.x / kRowThreads; row < rows; row += kAttentionThreads / kRowThreads) {
      Partial all = Partial::merge<kKeyWarps>(partial(row), kWarpRows * partial_floats(kSize),
                                              kKeyWarps, kSize, column);
      const int head = attention_.head_of(key_head_, first_row_ + row);
      if (!kIsFlat || launch_.splits == 1) {
        all.finish<X>(attention_, head, attention_.row_at(stretch_, key_head_, first_row_ + row),
                      column);
        continue;
      }
      const int number =
          (stretch_number_ * attention_.cache.heads.queries + head) * launch_.splits + split_;
      float* to = static_cast<float*>(attention_.workspace) + number * partial_floats(size_);
      *reinterpret_cast<float4*>(to + column) = all.sums;
      if (column == 0) *reinterpret_cast<float2*>(to + size_) = {all.top, all.total};
    }
  }

  const AttentionLaunch& launch_;
  const Attention& attention_ = launch_.attention;
  const std::uint32_t keys_, values_;
  const int size_ = attention_.cache.heads.size;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int first_key_ = kIsFlat ? warp_ * kWarpKeys : 0;
  // Later stretches see more pages, so they start first.
  const int stretch_number_ = launch_.first_stretch + gridDim.z - 1 - blockIdx.z;
  const Stretch stretch_ = attention_.stretches[stretch_number_];
  const int key_head_ = blockIdx.y;
  const int split_ = kIsFlat ? blockIdx.x % launch_.splits : 0;
  const int first_row_ = (kIsFlat ? blockIdx.x / launch_.splits : blockIdx.x) * kRows;
  const int rows_ = stretch_.count * attention_.cache.heads.group();
  const int last_position_ = attention_.position_of(stretch_, min(first_row_ + kRows, rows_) - 1);

  Couple<X> queries_[kSize / 4];
  int positions_[2];
  float sums_[kSize / 8][4] = {};
  float tops_[2] = {-FLT_MAX, -FLT_MAX};
  float totals_[2] = {};
};

template <class X, int kSize, bool kIsFlat>
__global__ void __launch_bounds__(kAttentionThreads, sizeof(X) == 2 ? 3 : 1)
    attention_kernel(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) std::byte attention_tiles[];
  ptx::start_next_kernel();
  Attender<X, kSize, kIsFlat>(launch, ptx::shared_address(attention_tiles)).run();
}

}  // namespace switchglu::cuda
