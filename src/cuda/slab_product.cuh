#pragma once

// The stream kernel's inner loop: a warp multiplies staged slabs by staged tokens.
//
// Codes go through the MMA as they are, and scale and offset are applied to each group's sum in
// float32, so no weight is ever rounded:
//
//   sum of (scale * code + offset) * x  =  scale * (sum of code * x)  +  offset * (sum of x)
//
// The sum of x is one more MMA, by a matrix of ones, which leaves it in the lanes that need it.

#include <cstdint>

#include "cuda/decode.cuh"
#include "cuda/groups.cuh"
#include "cuda/product.h"

namespace switchglu::cuda {

/// Where a warp's operands lie in a stage.
struct Operands {
  std::uint32_t slabs;  ///< the first strip's, one after the other
  int strip_pitch;
  std::uint32_t tokens;
  int token_pitch;
  int token_tiles;
};

/// The sums of `kStrips` strips by up to `kTokenTiles` tiles of 8 tokens, laid out as `mma` says.
template <class V, int kStrips, int kTokenTiles>
class SlabProduct {
  using Codec = typename V::Codec;
  using X = typename V::X;
  using Decode = Decoder<typename Codec::Code, X>;
  using W = typename Decode::Operand;
  static constexpr int kSteps = kTileColumns / V::kStep;  // in a tile
  static constexpr int kMmas = V::kStep / 16;             // in a step
  using TileGroups = Groups<V, float2, kStrips, kSteps>;

 public:
  float sums[kStrips][kTokenTiles][4] = {};

  /// Adds `count` slabs, for at most `kTiles` tiles of tokens. Where a slab has no second tile,
  /// whatever lies there is finite and meets zeros.
  template <int kTiles = kTokenTiles>
  __device__ void add(const Slab& slab, Operands operands, int count) {
    // Each lane names one row to `load_matrices`, or reads its own couples of one.
    const unsigned lane = lane_index();
    operands.tokens += sizeof(X) == 2 ? lane % 8 * operands.token_pitch + lane / 8 % kMatrices * 16
                                      : lane / 4 * operands.token_pitch + lane % 4 * 8;
#pragma unroll 1
    do {
#pragma unroll
      for (int tile = 0; tile < tiles_per_slab(V::kBits); ++tile)
        add_tile<kTiles>(slab, operands, tile);
      operands.slabs += slab.bytes;
      operands.tokens += V::kSlabColumns * sizeof(X);
    } while (--count > 0);
  }

 private:
  static constexpr int kMatrices = kMmas == 1 ? 2 : 4;  // of tokens, in one load

  /// The slab's tile of columns number `index`.
  template <int kTiles>
  __device__ void add_tile(const Slab& slab, const Operands& operands, int index) {
    const TileGroups groups(slab, operands.slabs, operands.strip_pitch, index * kSteps);
    std::uint32_t words[kStrips][V::kBits];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      load_words(words[strip], operands.slabs + strip * operands.strip_pitch + slab.tiles_at +
                                   index * tile_bytes(V::kBits));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Couple<W> weights[kStrips][4 * kMmas];
#pragma unroll
      for (int i = 0; i < kStrips * 4 * kMmas; ++i) {
        weights[i % kStrips][i / kStrips] =
            Decode::couple(words[i % kStrips], step * 4 * kMmas + i / kStrips);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 0 && tile >= operands.token_tiles) break;
        Couple<X> x[2 * kMmas];
        load_tokens(x, operands.tokens + tile * kTokenTile * operands.token_pitch +
                           (index * kTileColumns + step * V::kStep) * sizeof(X));
        add_step(weights, x, groups, step, tile);
      }
    }
  }

  __device__ static void load_tokens(Couple<X> (&x)[2 * kMmas], std::uint32_t from) {
#pragma unroll
    for (int i = 0; i < 2 * kMmas; i += sizeof(X) == 2 ? kMatrices : 1) {
      if constexpr (sizeof(X) == 2) {
        ptx::load_matrices<kMatrices>(x + i, from + 16 * i);
      } else {
        x[i] = ptx::shared<Couple<X>>(from)[4 * i];
      }
    }
  }

  __device__ void add_step(const Couple<W> (&weights)[kStrips][4 * kMmas],
                           const Couple<X> (&x)[2 * kMmas], const TileGroups& groups, int step,
                           int tile) {
    float x_sums[4] = {};
    if constexpr (Codec::kHasOffsets) add_up<W, kMmas>(x_sums, x);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kMmas; ++i) mma(dots, weights[strip] + 4 * i, x + 2 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        groups.scale_into(sums[strip][tile][i], strip, step, i >= 2, dots[i], x_sums[i]);
      }
    }
  }
};

}  // namespace switchglu::cuda
