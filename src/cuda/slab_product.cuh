#pragma once

// The latency and stream kernels' inner loop: a warp multiplies staged slabs by staged tokens.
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
  static constexpr int kSteps = V::kSlabColumns / V::kStep;
  static constexpr int kStepsPerTile = kTileColumns / V::kStep;
  static constexpr int kMmas = V::kStep / 16;  // in a step
  using SlabGroups = Groups<V, kStrips, kSteps>;

 public:
  float sums[kStrips][kTokenTiles][4] = {};

  /// Adds `count` slabs, for at most `kTiles` tiles of tokens. Where a slab has no second tile,
  /// whatever lies there is finite and meets zeros.
  template <int kTiles = kTokenTiles>
  __device__ void add(const Slab& slab, Operands operands, int count) {
    // Each lane names one row to `load_matrices`, or reads its own couples of one.
    const unsigned lane = threadIdx.x % kWarpSize;
    operands.tokens += sizeof(X) == 2 ? lane % 8 * operands.token_pitch + lane / 8 % kMatrices * 16
                                      : lane / 4 * operands.token_pitch + lane % 4 * 8;
#pragma unroll 1
    do {
      add_slab<kTiles>(slab, operands);
      operands.slabs += slab.bytes;
      operands.tokens += V::kSlabColumns * sizeof(X);
    } while (--count > 0);
  }

 private:
  static constexpr int kMatrices = kMmas == 1 ? 2 : 4;  // of tokens, in one load

  template <int kTiles>
  __device__ void add_slab(const Slab& slab, const Operands& operands) {
    const SlabGroups groups(slab, operands.slabs, operands.strip_pitch, 0);
    std::uint32_t words[kStrips][V::kBits];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Couple<W> weights[kStrips][4 * kMmas];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (step % kStepsPerTile == 0) {
          const int tile_at = slab.tiles_at + step / kStepsPerTile * tile_bytes(V::kBits);
          load_words(words[strip], operands.slabs + strip * operands.strip_pitch + tile_at);
        }
#pragma unroll
        for (int i = 0; i < 4 * kMmas; ++i) {
          weights[strip][i] = Decode::couple(words[strip], step % kStepsPerTile * 4 * kMmas + i);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 0 && tile >= operands.token_tiles) break;
        Couple<X> x[2 * kMmas];
        load_tokens(x, operands.tokens + tile * kTokenTile * operands.token_pitch +
                           step * V::kStep * sizeof(X));
        add_step(weights, x, groups, step, tile);
      }
    }
  }

  __device__ static void load_tokens(Couple<X> (&x)[2 * kMmas], std::uint32_t from) {
#pragma unroll
    for (int i = 0; i < 2 * kMmas; i += kMatrices) {
      std::uint32_t loaded[kMatrices];
      if constexpr (sizeof(X) == 2) ptx::load_matrices<kMatrices>(loaded, from + 16 * i);
#pragma unroll
      for (int j = 0; j < kMatrices; ++j) {
        if constexpr (sizeof(X) == 2) {
          x[i + j] = {loaded[j]};
        } else {
          x[i + j] = ptx::shared<Couple<X>>(from)[4 * (i + j)];
        }
      }
    }
  }

  __device__ void add_step(const Couple<W> (&weights)[kStrips][4 * kMmas],
                           const Couple<X> (&x)[2 * kMmas], const SlabGroups& groups, int step,
                           int tile) {
    static_assert(Codec::kHasOffsets || Decode::kExcess == 0, "the offset takes the excess away");
    float x_sums[4] = {};
    if constexpr (Codec::kHasOffsets) {
      const Couple<W> one{Half<W>::power_of_two(0)};
      const Couple<W> ones[4] = {one, one, one, one};
#pragma unroll
      for (int i = 0; i < kMmas; ++i) mma(x_sums, ones, x + 2 * i);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < kMmas; ++i) mma(dots, weights[strip] + 4 * i, x + 2 * i);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto of_row = [&](float2 both) { return i < 2 ? both.x : both.y; };
        const float scale = kIsScaled<Codec> ? of_row(groups.scales[strip][step]) : 1;
        float& sum = sums[strip][tile][i];
        if constexpr (Codec::kHasOffsets) {
          const float offset = fmaf(-Decode::kExcess, scale, of_row(groups.offsets[strip][step]));
          sum = fmaf(offset, x_sums[i], sum);
        }
        sum = fmaf(scale, dots[i], sum);
      }
    }
  }
};

}  // namespace switchglu::cuda
