#pragma once

// One matrix for every token, where either is small, so there is nothing to sort or to queue.
//
// A block owns one or two strips and a tile of tokens. Warp w takes slabs w, w + 8 and so on, and
// the warps' sums are added in their order, so a token's bits do not depend on the batch. The first
// weights are fetched while the previous kernel still runs.

#include "cuda/dense.h"
#include "cuda/epilogue.cuh"
#include "cuda/slab_product.cuh"
#include "cuda/variant.h"

namespace switchglu::cuda {

/// One warp's slabs.
template <class V, bool kIsWide>
class DenseShare {
  using X = typename V::X;
  static constexpr int kStrips = dense_strips(kIsWide);
  static constexpr int kTiles = dense_tokens(kIsWide, sizeof(X)) / kTokenTile;
  static constexpr int kPieceColumns = 16 / sizeof(X);
  static constexpr int kPieces = V::kSlabColumns / kPieceColumns;  // of a token, in a slab

 public:
  __device__ DenseShare(const DenseProduct& product, std::uint32_t stages, int tokens)
      : product_(product), stages_(stages), tokens_(tokens) {}

  /// Leaves its sums in its stages, as [token][strip][row].
  __device__ __forceinline__ void multiply() {
    const int slabs = product_.layout.slabs;
    const int turn = product_.stages * kDenseWarps;
    for_each_stage([&](std::uint32_t stage, int slab) {
      if (slab < slabs) fetch_weights(stage, slab);
    });
    ptx::wait_for_previous_kernel();
    for_each_stage([&](std::uint32_t stage, int slab) {
      if (slab < slabs) fetch_tokens(stage, slab);
      ptx::end_copies();
    });

#pragma unroll 1
    for (int slab = warp_, index = 0; slab < slabs; slab += kDenseWarps) {
      const std::uint32_t stage = stages_ + index * product_.stage_bytes;
      index = index + 1 == product_.stages ? 0 : index + 1;
      ptx::wait_for_copies<kDenseStages - 1>(product_.stages - 1);
      __syncwarp();
      sums_.add(slab_,
                {stage, slab_.bytes, stage + kStrips * slab_.bytes, product_.token_pitch,
                 ceil_div(tokens_, kTokenTile)},
                1);
      __syncwarp();
      if (slab + turn < slabs) {
        fetch_weights(stage, slab + turn);
        fetch_tokens(stage, slab + turn);
      }
      ptx::end_copies();
    }

#pragma unroll
    for (int i = 0; i < 2 * kTiles * kStrips; ++i) {
      const int strip = i % kStrips;
      const int odd = i / kStrips % 2;
      const int tile = i / kStrips / 2;
      const int token = tile * kTokenTile + lane_index() % 4 * 2 + odd;
      const float (&sums)[4] = sums_.sums[strip][tile];
      if (token >= tokens_) break;
      ptx::shared<float2>(
          stages_)[(token * kStrips + strip) * kStripRows / 2 + lane_index() / 4] = {sums[odd],
                                                                                     sums[odd + 2]};
    }
  }

 private:
  /// With the slab that each stage gets first.
  template <class Visit>
  __device__ __forceinline__ void for_each_stage(const Visit& visit) const {
#pragma unroll 1
    for (int i = 0; i < product_.stages; ++i)
      visit(stages_ + i * product_.stage_bytes, warp_ + i * kDenseWarps);
  }

  /// The last stands in for one past it.
  __device__ const std::byte* strip(int index) const {
    const Layout& layout = product_.layout;
    return product_.matrix.strips +
           layout.strip_at(0, min(blockIdx.x * kStrips + index, layout.strips - 1));
  }

  __device__ void fetch_weights(std::uint32_t stage, int slab) const {
    const int from = slab * slab_.bytes;
    const int bytes = min(slab_.bytes, product_.layout.strip_bytes - from);
#pragma unroll 1
    for (int at = lane_index() * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        ptx::copy_16(stage + i * slab_.bytes + at, strip(i) + from + at);
    }
  }

  __device__ void fetch_tokens(std::uint32_t stage, int slab) const {
    constexpr int kAtOnce = kWarpSize / kPieces;
    const Input& x = product_.x;
    const int piece = lane_index() % kPieces;
    const int column = slab * V::kSlabColumns + piece * kPieceColumns;
    const std::uint32_t first = stage + kStrips * slab_.bytes + piece * 16;
#pragma unroll 1
    for (int token = lane_index() / kPieces; token < tokens_; token += kAtOnce) {
      const std::uint32_t to = first + token * product_.token_pitch;
      const X* row = row_of<X>(x, blockIdx.y * product_.tile + token);
      x.vectorized ? ptx::copy_16(to, row + column, column < x.pitch)
                   : stage_slowly(to, x, row, column, 0);
    }
  }

  const DenseProduct& product_;
  const std::uint32_t stages_;
  const int tokens_;
  const int warp_ = warp_index();
  const Slab slab_ = V::slab(product_.layout);
  SlabProduct<V, kStrips, kTiles> sums_;
};

template <class V, bool kIsWide>
__global__ void __launch_bounds__(kDenseWarps* kWarpSize,
                                  dense_blocks(kIsWide) * 2 / sizeof(typename V::X))
    dense_kernel(const __grid_constant__ DenseProduct product) {
  using X = typename V::X;
  constexpr int kCouples = dense_strips(kIsWide) * kStripRows / 2;
  extern __shared__ __align__(128) std::byte dense_stages[];
  ptx::start_next_kernel();

  const Layout& layout = product.layout;
  const int first_token = blockIdx.y * product.tile;
  const int tokens = min(product.tile, product.tokens - first_token);
  const int row = 2 * (blockIdx.x * kCouples + threadIdx.x % kCouples);
  const RowTerms terms(product.matrix, layout, 0, min(row, layout.padded_rows() - 2));
  const auto stages_of = [&](int warp) {
    return ptx::shared_address(dense_stages) + warp * product.stages * product.stage_bytes;
  };
  if (product.x.vectorized && blockIdx.x == 0 && warp_index() == 0) {
    // Only into the L2 cache, which the previous kernel's writes go through.
    ptx::prefetch_bulk(row_of<X>(product.x, first_token), product.x.pitch * sizeof(X));
  }
  DenseShare<V, kIsWide>(product, stages_of(warp_index()), tokens).multiply();
  __syncthreads();

#pragma unroll 1
  for (int at = threadIdx.x; at < tokens * kCouples; at += kDenseWarps * kWarpSize) {
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < kDenseWarps; ++warp) {
      const float2 term = ptx::shared<float2>(stages_of(warp))[at];
      sum = {sum.x + term.x, sum.y + term.y};
    }
    sum = terms.apply(sum, {1, 1});
    const int token = first_token + at / kCouples;
    product.y_type == DType::kFloat32 ? store<float>(product.y, layout.rows, token, row, sum)
                                      : store<X>(product.y, layout.rows, token, row, sum);
  }
}

template <class X>
Entry<DenseProduct> dense_entry(const Format& format, bool is_wide) {
  return select_variant<X>(
      format, [&]<class V>(V) { return is_wide ? dense_kernel<V, true> : dense_kernel<V, false>; });
}

}  // namespace switchglu::cuda
