#pragma once

// The latency kernel's inner loop: a warp multiplies staged slabs by one token. The arithmetic is
// that of slab_product.cuh, but the MMA's eight places for tokens hold eight *steps* of the one:
//
//                       place 0    1    2   ...   7
//   step 0's codes         [use]   .    .         .       Each step keeps one column of its result.
//   step 1's codes           .   [use]  .         .       The token is loaded, summed and scaled
//   ...                                                   once for all eight.

#include <cstdint>

#include "cuda/decode.cuh"
#include "cuda/groups.cuh"
#include "cuda/product.h"

namespace switchglu::cuda {

template <class V>
class TokenProduct {
  using Codec = typename V::Codec;
  using X = typename V::X;
  using Decode = Decoder<typename Codec::Code, X>;
  using W = typename Decode::Operand;
  static constexpr int kSlabSteps = V::kSlabColumns / V::kStep;
  static constexpr int kSlabTiles = tiles_per_slab(V::kBits);
  static constexpr int kTileSteps = kTileColumns / V::kStep;
  static constexpr int kMmas = V::kStep / 16;  // in a step

 public:
  static constexpr int kPieceColumns = 16 / sizeof(X);
  static constexpr int kMostPieces = kTokenTile * V::kStep / kPieceColumns;

  /// Where the token's 16-byte piece number `piece` is staged. The same piece of every step lies in
  /// other banks.
  __device__ static int piece_at(unsigned piece) {
    return (piece ^ piece / 8 % std::min(V::kStep / kPieceColumns, 8)) * 16;
  }

  /// Adds the `count` slabs at `slabs`, which have at most eight steps. Where a slab has no second
  /// tile, whatever lies there is finite and meets zeros.
  __device__ void add(const Slab& slab, std::uint32_t slabs, std::uint32_t token, int count) {
    const Steps x = load_steps(token, count * kSlabSteps);
    const int owner = threadIdx.x % 4;  // of steps 2 * owner and the next

    float2 dots[2] = {};
#pragma unroll
    for (int tile = 0; tile < kTokenTile / kTileSteps; ++tile) {
      if (tile % kSlabTiles == 0 && tile > 0 && tile / kSlabTiles >= count) break;
      std::uint32_t words[V::kBits];
      load_words(words, slabs + tile / kSlabTiles * slab.bytes + slab.tiles_at +
                            tile % kSlabTiles * tile_bytes(V::kBits));
#pragma unroll
      for (int step = tile * kTileSteps; step < (tile + 1) * kTileSteps; ++step) {
        float all[4] = {};
        multiply_step(all, words, step % kTileSteps, x);
        if (owner == step / 2) dots[step % 2] = {all[step % 2], all[step % 2 + 2]};
      }
    }

    float x_sums[4] = {};
    if constexpr (Codec::kHasOffsets) add_up<W, kMmas>(x_sums, x.couples);
    // A lane's two steps lie in one slab, unless slabs have one step and with it no scales.
    const int my_slab = 2 * owner / kSlabSteps;
    if (my_slab >= count) return;
    const Groups<V, float2, 1, 2> groups(slab, slabs + my_slab * slab.bytes, 0,
                                         2 * owner % kSlabSteps);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      groups.scale_into(sums_.x, 0, i, false, dots[i].x, x_sums[i]);
      groups.scale_into(sums_.y, 0, i, true, dots[i].y, x_sums[i]);
    }
  }

  /// Of rows 2g and 2g + 1. Lanes 4g to 4g + 3 each have a part.
  __device__ float2 sums() const { return sums_; }

 private:
  /// Lane 4g + t has its part of step g.
  struct Steps {
    Couple<X> couples[2 * kMmas];
  };

  /// The last of the `count` steps stands in for any past it.
  __device__ static Steps load_steps(std::uint32_t token, int count) {
    constexpr int kStepPieces = V::kStep / kPieceColumns;
    const int lane = lane_index();
    Steps steps;
    if constexpr (sizeof(X) == 2) {
      constexpr int kMatrices = std::min(kStepPieces, 4);
      const int first = min(lane % 8, count - 1) * kStepPieces + lane / 8 % kMatrices;
#pragma unroll
      for (int i = 0; i < kStepPieces; i += kMatrices) {
        ptx::load_matrices<kMatrices>(&steps.couples[i], token + piece_at(first + i));
      }
    } else {
      const int first = min(lane / 4, count - 1) * kStepPieces + lane % 4 / 2;
#pragma unroll
      for (int i = 0; i < 2 * kMmas; ++i) {
        steps.couples[i] = ptx::shared<Couple<X>>(token + piece_at(first + 2 * i))[lane % 2];
      }
    }
    return steps;
  }

  __device__ static void multiply_step(float (&all)[4], const std::uint32_t* words, int step,
                                       const Steps& x) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      Couple<W> weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = Decode::couple(words, 4 * (step * kMmas + i) + j);
      mma(all, weights, x.couples + 2 * i);
    }
  }

  float2 sums_{};
};

}  // namespace switchglu::cuda
