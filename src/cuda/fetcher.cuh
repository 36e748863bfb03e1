#pragma once

// Fills a ring with a tile's slabs and tokens. One warp fetches for each four that multiply. It
// runs alone, a few cycles to an instruction, so whatever can be is worked out once for the tile.
//
//   a stage:  | tokens | warp 0: strip, strip | warp 1 | ...

#include "cuda/hidden.cuh"
#include "cuda/notice.cuh"
#include "cuda/ring.cuh"

namespace switchglu::cuda {

/// A token's row is fetched in *runs* of 128 bytes, each by eight lanes.
inline constexpr int kRunBytes = 128;
inline constexpr int kRunLanes = kRunBytes / 16;

/// `Staging` says how a kernel's stages are laid out:
///   kWarps                            that multiply
///   kBatch                            tokens that are looked up together
///   kRunPitch                         from one run of a token to its next
///   slabs(tiling)                     of each strip
///   piece_at(tiling, token, piece)    where a 16-byte piece of a token's first run goes
template <class V, class Staging>
class Fetcher {
  using X = typename V::X;
  static constexpr int kStrips = kGroupWarps * kWarpStrips;
  static constexpr int kTokensAtOnce = Staging::kWarps / kGroupWarps * kWarpSize / kRunLanes;
  static constexpr int kRunColumns = kRunBytes / sizeof(X);
  static constexpr int kSlabRuns = V::kSlabColumns / kRunColumns;

 public:
  /// `warp` counts among those that fetch.
  __device__ Fetcher(const Chain& chain, const Assignment& tile, int warp)
      : tiling_(chain.products[0].tiling),
        slab_bytes_(V::slab(chain.products[0].layout).bytes),
        product_(chain.products[tile.link]),
        tile_(tile),
        warp_(warp) {
    const int share = tile.column * Staging::kWarps + warp * kGroupWarps;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      strips_[i] =
          uniform(product_.matrices[i % kWarpStrips].strips +
                  product_.layout.strip_at(tile.expert, nearest_strip(product_, share, i)));
    }
  }

  /// That the tile has to fetch.
  __device__ int slabs() const {
    return tile_.expert == Routing::kNoExpert ? 0 : product_.layout.slabs;
  }

  /// The stage that starts at slab `first`.
  __device__ __forceinline__ void fill(const Stage& stage, int first) const {
    const int from = first * slab_bytes_;
    fetch_strips(stage, tiling_.slabs_at + warp_ * kStrips * tiling_.strip_pitch,
                 tiling_.strip_pitch, strips_, from,
                 min(Staging::slabs(tiling_) * slab_bytes_, strip_bytes_ - from), is_shared_);
    if (is_plain_) {
      for_each_piece<Staging::kBatch>(
          stage, first,
          [&](std::uint32_t to, int /*token*/, const X* row, unsigned column, int run) {
            const X* piece = row + column;
            ptx::copy_16(to, piece + run * kRunColumns, column + run * kRunColumns < pitch_);
          });
      // Unlike the stores below, copies reach the tensor cores through the barrier alone.
      return ptx::barrier_arrive_after_copies(stage.barrier);
    }
    for_each_piece<kTokensAtOnce>(
        stage, first, [&](std::uint32_t to, int token, const X* row, int column, int run) {
          stage_slowly(to, product_.x, row, column + run * kRunColumns,
                       kHasExponents<X> ? tile_.exponents[token] : 0);
        });
    ptx::publish_shared();
    ptx::barrier_arrive(stage.barrier);
  }

 private:
  /// Calls `copy(to, token, its row, column in the slab's first run, run)` for each of this lane's
  /// pieces.
  template <int kBatch, class Copy>
  __device__ __forceinline__ void for_each_piece(const Stage& stage, int first,
                                                 const Copy& copy) const {
    constexpr int kTurns = kBatch / kTokensAtOnce;
    const unsigned thread = warp_ * kWarpSize + lane_index();
    const int piece = thread % kRunLanes;
    const int first_token = thread / kRunLanes;
    const int turn_bytes = Staging::piece_at(tiling_, kTokensAtOnce, 0);
#pragma unroll 1
    for (int slab = 0; slab < Staging::slabs(tiling_); ++slab) {
      const int column = (first + slab) * V::kSlabColumns + piece * kRunColumns / kRunLanes;
      std::uint32_t to = stage.data + Staging::piece_at(tiling_, first_token, piece) +
                         slab * kSlabRuns * Staging::kRunPitch;
#pragma unroll 1
      for (int token = first_token; token < tile_.count; token += kBatch) {
        const X* rows[kTurns];
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          rows[turn] = static_cast<const X*>(tile_.tokens[token + turn * kTokensAtOnce].input);
        }
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn, to += turn_bytes) {
          if (token + turn * kTokensAtOnce >= tile_.count) continue;
#pragma unroll(kTurns > 1 ? kSlabRuns : 1)
          for (int run = 0; run < kSlabRuns; ++run) {
            copy(to + run * Staging::kRunPitch, token + turn * kTokensAtOnce, rows[turn], column,
                 run);
          }
        }
      }
    }
  }

  // The two products' stages are alike, and the first's geometry needs no look-up.
  const Tiling& tiling_;
  const int slab_bytes_;
  const Product& product_;
  const Assignment& tile_;
  const int warp_;
  const int strip_bytes_ = uniform(product_.layout.strip_bytes);
  const unsigned pitch_ = uniform(product_.x.pitch);
  const bool is_plain_ = uniform(product_.x.vectorized && !tile_.is_scaled);
  const bool is_shared_ = uniform(tile_.is_shared);
  const std::byte* strips_[kStrips];
};

}  // namespace switchglu::cuda
