#pragma once

// The inner loop of every kernel: a warp multiplies slabs in shared memory by staged tokens.
//
// Codes go through the MMA as they are, and scale and offset are applied to each group's sum in
// float32, so no weight is ever rounded:
//
//   sum of (scale * code + offset) * x  =  scale * (sum of code * x)  +  offset * (sum of x)
//
// The sum of x is one more MMA, by a matrix of ones, which leaves it in the lanes that need it.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/decode.cuh"
#include "cuda/product.h"
#include "formats/codec_list.h"

namespace switchglu::cuda {

/// All that a product kernel is compiled for. Scales are applied every `Step` columns, which must
/// divide the group size.
template <class CodecType, class XType, int Step>
struct Variant {
  using Codec = CodecType;
  using X = XType;
  static constexpr int kStep = Step;
  static constexpr int kBits = Codec::Code::kBits;
  static constexpr int kSlabColumns = slab_columns(kBits);
  static constexpr int kRowPitch = staged_row_bytes(kBits, sizeof(X));
};

/// Calls `entry_for(Variant{})` with the variant that serves `format`. float32 need not be quick,
/// so it has only the shortest step.
template <class X, class EntryFor>
Entry<Product> select_variant(const Format& format, const EntryFor& entry_for) {
  return visit_codec(format, [&]<class Codec>(Codec) -> Entry<Product> {
    if constexpr (kIsScaled<Codec>) {
      constexpr int kShortest = std::min(Codec::kGroupSizes.front(), kTileColumns);
      constexpr int kLongest = std::min(Codec::kGroupSizes.back(), kTileColumns);
      if constexpr (sizeof(X) == 2) {
        if (format.group_size >= kLongest) return entry_for(Variant<Codec, X, kLongest>{});
      }
      return entry_for(Variant<Codec, X, kShortest>{});
    } else {
      return entry_for(Variant<Codec, X, kTileColumns>{});
    }
  });
}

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

 public:
  float sums[kStrips][kTokenTiles][4] = {};

  /// `slabs` lie `layout.slab_bytes` apart, and the tokens' `rows` lie `pitch` apart. Where a slab
  /// has no second tile, whatever lies there is finite and meets zeros.
  __device__ void add(const Layout& layout, std::uint32_t slabs, std::uint32_t rows, int pitch,
                      int token_tiles) {
    const int lane = threadIdx.x % kWarpSize;
    const Groups groups = load_groups(layout, slabs, lane);
    std::uint32_t words[kStrips][V::kBits];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Couple<W> weights[kStrips][4 * kMmas];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (step % kStepsPerTile == 0) {
          const int tile_at = layout.tiles_at + step / kStepsPerTile * tile_bytes(V::kBits);
          load_words(words[strip], slabs + strip * layout.slab_bytes + tile_at, lane);
        }
#pragma unroll
        for (int i = 0; i < 4 * kMmas; ++i) {
          weights[strip][i] = Decode::couple(words[strip], step % kStepsPerTile * 4 * kMmas + i);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        if (tile > 0 && tile >= token_tiles) break;
        Couple<X> x[2 * kMmas];
        load_tokens(x, rows + tile * kTokenTile * pitch + step * V::kStep * sizeof(X), pitch, lane);
        add_step(weights, x, groups, step, tile);
      }
    }
  }

 private:
  /// Of this lane's two rows.
  struct Groups {
    float2 scales[kStrips][kSteps];
    float2 offsets[kStrips][kSteps];
  };

  __device__ static Groups load_groups(const Layout& layout, std::uint32_t slabs, int lane) {
    Groups groups;
    const auto load = [&](float2(&values)[kStrips][kSteps], std::uint32_t from, DType dtype) {
      if constexpr (kIsScaled<Codec>) {
        const int shift = Codec::kGroupSizes.size() == 1
                              ? 0
                              : layout.group_shift - std::countr_zero(unsigned{V::kStep});
        visit_scale_type(typename Codec::ScaleTypes{}, dtype, [&]<class T>(T) {
#pragma unroll
          for (int i = 0; i < kStrips * kSteps; ++i) {
            const auto* strip = ptx::shared<Couple<T>>(from + i / kSteps * layout.slab_bytes);
            values[i / kSteps][i % kSteps] = strip[(i % kSteps >> shift) * 8 + lane / 4].floats();
          }
        });
      }
    };
    load(groups.scales, slabs, layout.scale_type);
    if constexpr (Codec::kHasOffsets) {
      load(groups.offsets, slabs + layout.offsets_at, layout.offset_type);
    }
    return groups;
  }

  __device__ static void load_tokens(Couple<X> (&x)[2 * kMmas], std::uint32_t rows, int pitch,
                                     int lane) {
    if constexpr (sizeof(X) == 2) {
      constexpr int kAtOnce = kMmas == 1 ? 2 : 4;
      const std::uint32_t mine = rows + lane % 8 * pitch + lane / 8 % kAtOnce * 16;
#pragma unroll
      for (int i = 0; i < 2 * kMmas; i += kAtOnce) {
        std::uint32_t loaded[kAtOnce];
        ptx::load_matrices<kAtOnce>(loaded, mine + 16 * i);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) x[i + j] = {loaded[j]};
      }
    } else {
      const auto* row = ptx::shared<Couple<X>>(rows + lane / 4 * pitch);
#pragma unroll
      for (int i = 0; i < 2 * kMmas; ++i) x[i] = row[4 * i + lane % 4];
    }
  }

  __device__ void add_step(const Couple<W> (&weights)[kStrips][4 * kMmas],
                           const Couple<X> (&x)[2 * kMmas], const Groups& groups, int step,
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
