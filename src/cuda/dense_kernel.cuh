#pragma once

// One matrix for every token, where either is small, so there is nothing to sort or to queue.
//
// A block owns one strip and a tile of tokens. Warp w takes slabs w, w + 8 and so on, and the
// warps' sums are added in their order, so a token's bits do not depend on the batch. The first
// weights are fetched while the previous kernel still runs.

#include "cuda/dense.h"
#include "cuda/epilogue.cuh"
#include "cuda/slab_product.cuh"
#include "cuda/variant.h"

namespace switchglu::cuda {

/// One warp's slabs.
template <class V>
class DenseShare {
  using X = typename V::X;
  static constexpr int kTiles = dense_tokens(sizeof(X)) / kTokenTile;
  static constexpr int kPieceColumns = 16 / sizeof(X);
  static constexpr int kPieces = V::kSlabColumns / kPieceColumns;  // of a token, in a slab

 public:
  __device__ DenseShare(const DenseProduct& product, std::uint32_t stages, int tokens)
      : product_(product), stages_(stages), tokens_(tokens) {}

  /// Leaves its sums in its stages, as [token][row].
  __device__ __forceinline__ void multiply() {
    const int turn = product_.stages * kDenseWarps;
    int first = warp_index();
    do {
      for_each_stage(first, [&](std::uint32_t stage, int slab) { fetch_weights(stage, slab); });
      if (first < kDenseWarps) ptx::wait_for_previous_kernel();
      for_each_stage(first, [&](std::uint32_t stage, int slab) { fetch_tokens(stage, slab); });
      ptx::wait_for_copies();
      __syncwarp();
      for_each_stage(first, [&](std::uint32_t stage, int /*slab*/) {
        const Operands operands{stage, 0, stage + slab_.bytes, product_.token_pitch,
                                ceil_div(tokens_, kTokenTile)};
        tokens_ <= kTokenTile ? sums_.template add<1>(slab_, operands, 1)
                              : sums_.add(slab_, operands, 1);
      });
      __syncwarp();
    } while ((first += turn) < product_.layout.slabs);

#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = i / 2 * kTokenTile + lane_index() % 4 * 2 + i % 2;
      const float (&sums)[4] = sums_.sums[0][i / 2];
      if (token >= tokens_) break;
      ptx::shared<float2>(stages_)[token * kStripRows / 2 + lane_index() / 4] = {sums[i % 2],
                                                                                 sums[i % 2 + 2]};
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_stage(int first, const Visit& visit) const {
    const int end = min(first + product_.stages * kDenseWarps, product_.layout.slabs);
    std::uint32_t stage = stages_;
#pragma unroll 1
    for (int slab = first; slab < end; slab += kDenseWarps, stage += product_.stage_bytes) {
      visit(stage, slab);
    }
  }

  __device__ void fetch_weights(std::uint32_t stage, int slab) const {
    const Layout& layout = product_.layout;
    const int from = slab * slab_.bytes;
    const std::byte* strip = product_.matrix.strips + layout.strip_at(0, blockIdx.x);
    const int bytes = min(slab_.bytes, layout.strip_bytes - from);
#pragma unroll 1
    for (int at = lane_index() * 16; at < bytes; at += kWarpSize * 16) {
      ptx::copy_16(stage + at, strip + from + at);
    }
  }

  __device__ void fetch_tokens(std::uint32_t stage, int slab) const {
    const Input& x = product_.x;
    const int piece = lane_index() % kPieces;
    const int column = slab * V::kSlabColumns + piece * kPieceColumns;
#pragma unroll 1
    for (int token = lane_index() / kPieces; token < tokens_; token += kWarpSize / kPieces) {
      const std::uint32_t to = stage + slab_.bytes + token * product_.token_pitch + piece * 16;
      const X* row = row_of<X>(x, blockIdx.y * product_.tile + token);
      x.vectorized ? ptx::copy_16(to, row + column, column < x.pitch)
                   : stage_slowly(to, x, row, column, 0);
    }
  }

  const DenseProduct& product_;
  const std::uint32_t stages_;
  const int tokens_;
  const Slab slab_ = V::slab(product_.layout);
  SlabProduct<V, 1, kTiles> sums_;
};

template <class V>
__global__ void __launch_bounds__(kDenseWarps* kWarpSize, 2)
    dense_kernel(const __grid_constant__ DenseProduct product) {
  constexpr int kCouples = kStripRows / 2;
  static_assert(kCouples * dense_tokens(2) <= kDenseWarps * kWarpSize);
  extern __shared__ __align__(128) std::byte dense_stages[];
  ptx::start_next_kernel();

  const int first_token = blockIdx.y * product.tile;
  const int tokens = min(product.tile, product.tokens - first_token);
  const int row = blockIdx.x * kStripRows + threadIdx.x % kCouples * 2;
  const RowTerms terms(product.matrix, product.layout, 0, row);
  const auto stages_of = [&](int warp) {
    return ptx::shared_address(dense_stages) + warp * product.stages * product.stage_bytes;
  };
  if (product.x.vectorized && warp_index() == 0) {
    // Only into the L2 cache, which the previous kernel's writes go through.
    ptx::prefetch_bulk(row_of<typename V::X>(product.x, first_token),
                       product.x.pitch * sizeof(typename V::X));
  }
  DenseShare<V>(product, stages_of(warp_index()), tokens).multiply();
  __syncthreads();

  const int token = threadIdx.x / kCouples;
  if (token >= tokens) return;
  float2 sum{};
#pragma unroll
  for (int warp = 0; warp < kDenseWarps; ++warp) {
    const float2 term = ptx::shared<float2>(stages_of(warp))[threadIdx.x];
    sum = {sum.x + term.x, sum.y + term.y};
  }
  sum = terms.apply(sum, {1, 1});
  product.y_type == DType::kFloat32
      ? store<float>(product.y, product.layout.rows, first_token + token, row, sum)
      : store<typename V::X>(product.y, product.layout.rows, first_token + token, row, sum);
}

template <class X>
Entry<DenseProduct> dense_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return dense_kernel<V>; });
}

}  // namespace switchglu::cuda
