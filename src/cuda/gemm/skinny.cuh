#pragma once

// The split-K dense GEMM for a router or a few tokens: one matrix for every token, where M or N is
// small, so there is nothing to sort or to schedule.
//
// A block owns one or three N-tiles by one M-tile. Warp w takes K-tiles w, w + 8 and so on, and the
// warps' sums are added in their order, so a token's bits do not depend on the batch. The first
// weights are loaded before the PDL wait.

#include "cuda/gemm/deferred_norm.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/warp_mma.cuh"

namespace switchglu::cuda {

/// One warp, which is its own producer. A stage has a K-tile of each N-tile, and then those columns
/// of the tokens.
template <class Config, bool kIsWide>
class SkinnyWarp {
  using X = typename Config::X;
  static constexpr int kNTiles = SkinnyShape::n_tiles(kIsWide);
  static constexpr int kTokenMmas = SkinnyShape::tile_m(kIsWide, sizeof(X)) / kMmaTokens;
  static constexpr int kChunkColumns = 16 / sizeof(X);
  static constexpr int kChunks = Config::kTileK / kChunkColumns;  // of a token, in a K-tile

 public:
  __device__ SkinnyWarp(const SkinnyParams& gemm, std::uint32_t stages, int tokens)
      : gemm_(gemm), stages_(stages), tokens_(tokens) {}

  /// Leaves its partial sums in its stages, as [token][N-tile][row]. It calls `after_pdl_wait`
  /// once it may read what earlier kernels wrote.
  template <class Callback>
  __device__ __forceinline__ void multiply(const Callback& after_pdl_wait) {
    const int k_tiles = gemm_.layout.k_tiles;
    const int pipeline_k_tiles = tiling_.stages * SkinnyShape::kWarps;
    for_each_stage([&](std::uint32_t stage, int k_tile) {
      if (k_tile < k_tiles) load_k_tile(stage, k_tile);
    });
    // The rest of the weights come as far as the L2 cache.
    if (pipeline_k_tiles < k_tiles && warp_ < kNTiles && blockIdx.y == 0) {
      const int start = pipeline_k_tiles * k_tile_.bytes;
      ptx::prefetch_l2(n_tile(warp_) + start, gemm_.layout.n_tile_bytes - start);
    }
    ptx::pdl_wait();
    for_each_stage([&](std::uint32_t stage, int k_tile) {
      if (k_tile < k_tiles) load_tokens(stage, k_tile);
      ptx::cp_async_commit();
    });
    after_pdl_wait();

#pragma unroll 1
    for (int k_tile = warp_, index = 0; k_tile < k_tiles; k_tile += SkinnyShape::kWarps) {
      const std::uint32_t stage = stages_ + index * tiling_.stage_bytes;
      index = index + 1 == tiling_.stages ? 0 : index + 1;
      ptx::cp_async_wait<SkinnyShape::kMaxStages - 1>(tiling_.stages - 1);
      __syncwarp();
      sums_.add(k_tile_,
                {stage, k_tile_.bytes, stage + kNTiles * k_tile_.bytes, tiling_.token_stride,
                 ceil_div(tokens_, kMmaTokens)},
                1);
      __syncwarp();
      if (k_tile + pipeline_k_tiles < k_tiles) {
        load_k_tile(stage, k_tile + pipeline_k_tiles);
        load_tokens(stage, k_tile + pipeline_k_tiles);
      }
      ptx::cp_async_commit();
    }

#pragma unroll
    for (int i = 0; i < 2 * kTokenMmas * kNTiles; ++i) {
      const int n_tile = i % kNTiles;
      const int odd = i / kNTiles % 2;
      const int m = i / kNTiles / 2;
      const int token = m * kMmaTokens + lane_index() % 4 * 2 + odd;
      const float (&sums)[4] = sums_.sums[n_tile][m];
      if (token >= tokens_) break;
      ptx::shared<float2>(stages_)[(token * kNTiles + n_tile) * kTileN / 2 + lane_index() / 4] = {
          sums[odd], sums[odd + 2]};
    }
  }

 private:
  /// Calls `visit(stage, k_tile)` with the K-tile that each stage gets first.
  template <class Visit>
  __device__ __forceinline__ void for_each_stage(const Visit& visit) const {
#pragma unroll 1
    for (int i = 0; i < tiling_.stages; ++i)
      visit(stages_ + i * tiling_.stage_bytes, warp_ + i * SkinnyShape::kWarps);
  }

  /// Returns one of the block's N-tiles. The matrix's last stands in for one past it.
  __device__ const std::byte* n_tile(int index) const {
    const Layout& layout = gemm_.layout;
    return gemm_.weights.tiles +
           layout.n_tile_start(min(blockIdx.x * kNTiles + index, layout.n_tiles - 1));
  }

  __device__ void load_k_tile(std::uint32_t stage, int k_tile) const {
    const int from = k_tile * k_tile_.bytes;
    const int bytes = min(k_tile_.bytes, gemm_.layout.n_tile_bytes - from);
#pragma unroll 1
    for (int at = lane_index() * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
      for (int i = 0; i < kNTiles; ++i)
        ptx::cp_async_16(stage + i * k_tile_.bytes + at, n_tile(i) + from + at);
    }
  }

  /// A lane takes one chunk of every few tokens. As a rolled loop, this would take microseconds.
  __device__ void load_tokens(std::uint32_t stage, int k_tile) const {
    constexpr int kAtOnce = kWarpSize / kChunks;
    const GemmInput& x = gemm_.x;
    const int first_token = lane_index() / kChunks;
    const int chunk = lane_index() % kChunks;
    const int column = k_tile * Config::kTileK + chunk * kChunkColumns;
    const int first_row = blockIdx.y * gemm_.tile_m + first_token;
    const std::uint32_t to =
        stage + kNTiles * k_tile_.bytes + first_token * tiling_.token_stride + chunk * 16;
    if (x.vectorized) {
#pragma unroll
      for (int i = 0; i < kTokenMmas * kMmaTokens; i += kAtOnce) {
        if (i % kMmaTokens == 0 && i >= tokens_) break;
        if (first_token + i >= tokens_) continue;
        ptx::cp_async_16(to + i * tiling_.token_stride, row_of<X>(x, first_row + i) + column,
                         column < x.stride);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; first_token + i < tokens_; i += kAtOnce)
      load_chunk_slowly(to + i * tiling_.token_stride, x, row_of<X>(x, first_row + i), column, 0);
  }

  const SkinnyParams& gemm_;
  const Tiling& tiling_ = gemm_.tiling;
  const std::uint32_t stages_;
  const int tokens_;
  const int warp_ = warp_index();
  const KTileLayout k_tile_ = Config::k_tile(gemm_.layout);
  WarpMma<Config, kNTiles, kTokenMmas> sums_;
};

template <class Config, bool kIsWide>
__global__ void __launch_bounds__(SkinnyShape::kWarps* kWarpSize,
                                  SkinnyShape::blocks_per_sm(kIsWide, sizeof(typename Config::X)))
    skinny_kernel(const __grid_constant__ SkinnyParams gemm) {
  using X = typename Config::X;
  constexpr int kPairs = SkinnyShape::n_tiles(kIsWide) * kTileN / 2;
  extern __shared__ __align__(128) std::byte skinny_stages[];
  ptx::pdl_trigger();

  const Layout& layout = gemm.layout;
  const int own_warp = warp_index();
  const int first_token = blockIdx.y * gemm.tile_m;
  const int tokens = min(gemm.tile_m, gemm.tokens - first_token);
  const int row = 2 * (blockIdx.x * kPairs + threadIdx.x % kPairs);
  // A thread keeps to one pair of rows.
  constexpr int kFinishers = SkinnyShape::kWarps * kWarpSize / kPairs * kPairs;
  const ScaleAndBias scale_and_bias(gemm.weights, 0, min(row, layout.padded_n() - 2));
  const auto stages_of = [&](int warp) {
    return ptx::shared_address(skinny_stages) + warp * gemm.tiling.stages * gemm.tiling.stage_bytes;
  };
  if (gemm.x.vectorized && blockIdx.x == 0 && own_warp == 0) {
    ptx::prefetch_l2(row_of<X>(gemm.x, first_token), gemm.x.stride * sizeof(X));
  }
  // With norms, one block has all the tokens, and a warp for each.
  static_assert(DeferredNorm::kMaxTokens <= std::min(kMmaTokens, SkinnyShape::kWarps));
  constexpr bool kHasNorms = kDefersNorms<X> && !kIsWide;
  const bool ends_in_norm = kHasNorms && gemm.norms.output;
  __shared__ float input_scales[SkinnyShape::kWarps];
  ResidualPair residual;
  SkinnyWarp<Config, kIsWide>(gemm, stages_of(own_warp), tokens).multiply([&] {
    if (ends_in_norm && threadIdx.x < tokens * kPairs)
      residual.load(gemm.norms.output, threadIdx.x / kPairs, row);
    if (!kHasNorms || own_warp >= tokens) return;
    const float scale = inverse_rms(gemm.norms.input, own_warp);
    if (lane_index() == 0) input_scales[own_warp] = scale;
  });
  __syncthreads();

  // In a narrow block, whole warps go through this loop.
  if (threadIdx.x >= kFinishers) return;
#pragma unroll 1
  for (int own = threadIdx.x; own - lane_index() < tokens * kPairs; own += kFinishers) {
    const int at = min(own, tokens * kPairs - 1);
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < SkinnyShape::kWarps; ++warp) {
      const float2 term = ptx::shared<float2>(stages_of(warp))[at];
      sum = {sum.x + term.x, sum.y + term.y};
    }
    const float input_scale = kHasNorms ? input_scales[at / kPairs] : 1;
    sum = scale_and_bias.apply(sum, {input_scale, input_scale});
    const int token = first_token + at / kPairs;
    if (ends_in_norm) return residual.add<X, 1>(gemm.norms.output, token, row, sum, own == at);
    if (own != at) return;
    gemm.y_type == DType::kFloat32 ? store<float>(gemm.y, layout.n, token, row, sum)
                                   : store<X>(gemm.y, layout.n, token, row, sum);
  }
}

}  // namespace switchglu::cuda
