#pragma once

// The `mma.sync` main loop of the grouped and the skinny GEMM, over operands in shared memory.
//
// Codes go through the MMA as they are. The scale and the offset are applied to each group's sum in
// float32, so no weight is ever rounded:
//
//   sum of (scale * code + offset) * x  =  scale * (sum of code * x)  +  offset * (sum of x)
//
// Under 16-bit x, integer zero points are subtracted from the codes instead, which is exact and
// needs no sum of x.

#include <cstdint>

#include "cuda/dequant/scales.cuh"
#include "cuda/params.h"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda {

/// Where a warp's operands lie in a stage.
struct Operands {
  std::uint32_t k_tiles;  ///< the first N-tile's, one after the other
  int n_tile_stride;
  std::uint32_t tokens;
  int token_stride;
  int token_mmas;
};

/// The accumulators of `kNTiles` N-tiles by up to `kTokenMmas` times 8 tokens, laid out as `mma`
/// says.
template <class Config, int kNTiles, int kTokenMmas>
class WarpMma {
  using Codec = typename Config::Codec;
  using X = typename Config::X;
  using Converter = typename Config::Converter;
  using W = typename Converter::Operand;
  static constexpr int kSteps = kSubtileK / Config::kScaleK;  // scale steps in a subtile
  static constexpr int kMmas = Config::kScaleK / 16;          // in a scale step
  static constexpr bool kSubtractsZeroPoints = Codec::kHasZeroPoints && sizeof(X) == 2;
  /// A K-tile's scales and zero points are loaded at once where they are few, so a group of 128's
  /// are converted only once.
  static constexpr int kScaleSubtiles = kSubtractsZeroPoints && kSteps == 1 ? 2 : 1;
  using Scales = ScaleFragment<Config, float2, kNTiles, kScaleSubtiles * kSteps>;

 public:
  float sums[kNTiles][kTokenMmas][4] = {};

  /// Adds `count` K-tiles, for at most `kUsedMmas` times 8 tokens. Where a K-tile has no second
  /// subtile, whatever lies there is finite and meets zeros.
  template <int kUsedMmas = kTokenMmas>
  __device__ void add(const KTileLayout& k_tile, Operands operands, int count) {
    // Each lane names one row to `ldmatrix`, or reads its own packed pairs of one.
    const unsigned lane = lane_index();
    operands.tokens += sizeof(X) == 2 ? lane % 8 * operands.token_stride + lane / 8 % kMatrices * 16
                                      : lane / 4 * operands.token_stride + lane % 4 * 8;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < subtiles_per_k_tile(Config::kBits); i += kScaleSubtiles) {
        const Scales scales(k_tile, operands.k_tiles, operands.n_tile_stride, i * kSteps);
        add_subtile<kUsedMmas>(k_tile, operands, scales, i);
        if (kScaleSubtiles > 1) add_subtile<kUsedMmas>(k_tile, operands, scales, i + 1);
      }
      operands.k_tiles += k_tile.bytes;
      operands.tokens += Config::kTileK * sizeof(X);
    } while (--count > 0);
  }

 private:
  static constexpr int kMatrices = kMmas == 1 ? 2 : 4;  // of tokens, in one load

  /// Adds the K-tile's subtile number `index`.
  template <int kUsedMmas>
  __device__ void add_subtile(const KTileLayout& k_tile, const Operands& operands,
                              const Scales& scales, int index) {
    std::uint32_t words[kNTiles][Config::kWords];
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      load_codes<Codec>(words[n_tile], k_tile, operands.k_tiles + n_tile * operands.n_tile_stride,
                        index);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int scale_index = index % kScaleSubtiles * kSteps + step;
      Packed2<W> weights[kNTiles][4 * kMmas];
#pragma unroll
      for (int i = 0; i < kNTiles * 4 * kMmas; ++i) {
        const int n_tile = i % kNTiles;
        const int pair = step * 4 * kMmas + i / kNTiles;
        if constexpr (kSubtractsZeroPoints) {
          weights[n_tile][i / kNTiles] =
              ZeroPointSubtracter<X>(scales.zero_points[n_tile][scale_index])
                  .pair(words[n_tile], pair);
        } else {
          weights[n_tile][i / kNTiles] = Converter::pair(words[n_tile], pair);
        }
      }
#pragma unroll
      for (int m = 0; m < kUsedMmas; ++m) {
        if (m > 0 && m >= operands.token_mmas) break;
        Packed2<X> x[2 * kMmas];
        load_tokens(x, operands.tokens + m * kMmaTokens * operands.token_stride +
                           (index * kSubtileK + step * Config::kScaleK) * sizeof(X));
        add_step(weights, x, scales, scale_index, m);
      }
    }
  }

  __device__ static void load_tokens(Packed2<X> (&x)[2 * kMmas], std::uint32_t from) {
#pragma unroll
    for (int i = 0; i < 2 * kMmas; i += sizeof(X) == 2 ? kMatrices : 1) {
      if constexpr (sizeof(X) == 2) {
        ptx::ldmatrix<kMatrices>(x + i, from + 16 * i);
      } else {
        x[i] = ptx::shared<Packed2<X>>(from)[4 * i];
      }
    }
  }

  __device__ void add_step(const Packed2<W> (&weights)[kNTiles][4 * kMmas],
                           const Packed2<X> (&x)[2 * kMmas], const Scales& scales, int step,
                           int m) {
    float x_sums[4] = {};
    if constexpr (Codec::kHasOffsets && !kSubtractsZeroPoints) sum_tokens<W, kMmas>(x_sums, x);
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kMmas; ++i) mma(dots, weights[n_tile] + 4 * i, x + 2 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[n_tile][m][i];
        if constexpr (kSubtractsZeroPoints) {
          constexpr float kUnit = 1 << ZeroPointSubtracter<X>::kTooSmall;
          sum = fmaf(kUnit * scales.scale(n_tile, step, i >= 2), dots[i], sum);
        } else {
          scales.scale_into(sum, n_tile, step, i >= 2, dots[i], x_sums[i]);
        }
      }
    }
  }
};

}  // namespace switchglu::cuda
