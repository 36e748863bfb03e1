#pragma once

// The prefill kernel for cards without WGMMA: Ampere, Ada and Blackwell. `plan` calls it
// "prefill/mma". Its blocks are those of grouped_mma.cuh, with this file's consumers.
//
// As on Hopper, it computes y^T = W x^T and dequantizes the weights in registers, once for an
// M-tile of up to 96 tokens. One block stays on each SM, and two stages of it fit in 99 KB.
//
//   warps 8, 9     produce: | 96 tokens x 128 columns | 16 N-tiles' packed K-tiles |
//   warps 0 to 7   consume. Each owns two N-tiles by all the tokens, so one `ldmatrix` of eight
//                  tokens feeds four MMAs.

#include "cuda/gemm/grouped_mma.cuh"
#include "cuda/gemm/warp_tile.cuh"

namespace switchglu::cuda {

/// A consumer warp's part of one work tile.
template <class Config>
class PrefillMmaConsumer {
 public:
  using Shape = PrefillMmaShape;
  using Descriptor = TileDescriptor<Shape::kTileM, Shape::kConsumerWarps * kWarpNTiles>;

  __device__ PrefillMmaConsumer(const GroupedParams& params, const WorkTile& tile, int warp)
      : params_(params), tile_(tile), warp_(warp), registers_(params.gemms[0], tile, warp) {}

  __device__ __forceinline__ void run(Pipeline& pipeline) {
    const GemmParams& gemm = params_.gemms[tile_.gemm];
    const int warp_tile = tile_.n_block * Shape::kConsumerWarps + warp_;
    if (tile_.expert == kNoId) {
      registers_.template clear<Shape::kTileM>();  // Pairs without an expert get rows of zeros.
    } else if (n_tile_of(gemm, warp_tile, 0) < gemm.layout.n_tiles) {
      main_loop(pipeline, gemm.layout.k_tiles);
    } else {
      // A warp past the end of the matrix still has to release the stages.
      for (int i = 0; i < gemm.layout.k_tiles; ++i)
        pipeline.consumer_release(pipeline.consumer_wait());
    }
    const WorkTile tile = tile_.reload();
    WarpEpilogue<X, Registers>(params_.gemms[tile.gemm], tile,
                               tile.n_block * Shape::kConsumerWarps + warp_)
        .run(registers_);
    if (has_dependents(params_, tile)) signal_dependents(params_, tile, 1);
  }

 private:
  using X = typename Config::X;
  using Registers = WarpTile<Config, Shape::kTileM>;
  static constexpr int kTokenStride = PrefillMmaShape::token_stride(Config::kBits);
  static constexpr int kWidthStep = kIsCommon<Config> ? 32 : 48;

  /// Runs the narrowest loop that holds the tile's tokens. Where a K-tile has no second subtile,
  /// whatever lies there is finite and meets zeros.
  template <int kTokens = kWidthStep>
  __device__ __forceinline__ void main_loop(Pipeline& pipeline, int k_tiles) {
    if constexpr (kTokens < Shape::kTileM) {
      if (tile_.count > kTokens) return main_loop<kTokens + kWidthStep>(pipeline, k_tiles);
    }
    registers_.template clear<Shape::kTileM>();
    // Each lane names one row of an 8 x 8 matrix to `ldmatrix`.
    const int my_row = lane_index() % 8 * kTokenStride + lane_index() / 8 * 16;
#pragma unroll 1
    for (int left = k_tiles; left > 0; --left) {
      const Stage stage = pipeline.consumer_wait();
#pragma unroll
      for (int index = 0; index < subtiles_per_k_tile(Config::kBits); ++index) {
        const auto packed = registers_.load(stage.data, index);
#pragma unroll
        for (int mma = 0; mma < kSubtileK / 16; mma += 2) {
          multiply<kTokens>(packed, mma,
                            stage.data + my_row + (index * kSubtileK + mma * 16) * sizeof(X));
        }
      }
      pipeline.consumer_release(stage);
    }
  }

  /// Multiplies the 32 columns from the subtile's MMA number `first` on.
  template <int kTokens>
  __device__ __forceinline__ void multiply(const typename Registers::Weights& packed, int first,
                                           std::uint32_t tokens) {
    Packed2<X> weights[2 * kWarpNTiles][4];
#pragma unroll
    for (int i = 0; i < 2 * kWarpNTiles; ++i) {
      const uint4 a = registers_.fragment(packed, i % kWarpNTiles, first + i / kWarpNTiles);
      weights[i][0] = {a.x}, weights[i][1] = {a.y}, weights[i][2] = {a.z}, weights[i][3] = {a.w};
    }
#pragma unroll
    for (int token = 0; token < kTokens; token += kMmaTokens) {
      Packed2<X> x[4];
      ptx::ldmatrix<4>(x, tokens + token * kTokenStride);
#pragma unroll
      for (int i = 0; i < 2 * kWarpNTiles; ++i) {
        float* sums = &registers_.accumulators[i % kWarpNTiles][token / 2];
        mma(reinterpret_cast<float (&)[4]>(*sums), weights[i], x + i / kWarpNTiles * 2);
      }
    }
  }

  const GroupedParams& params_;
  const WorkTile& tile_;
  const int warp_;
  Registers registers_;
};

}  // namespace switchglu::cuda
