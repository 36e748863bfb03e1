#pragma once

// The products for tens of tokens: an expert's weights stream past all of its tokens once.
//
// A few blocks stay on each multiprocessor and take tiles from the queue. A tile is up to 32 pairs
// of one expert by eight strips. One warp dispatches and fetches tile after tile, so memory stays
// busy across their ends. Four warps own two strips each, so that each token that they load serves
// both: the same rows of gate and up, or 32 rows of one matrix.

#include "cuda/fetcher.cuh"
#include "cuda/queue.cuh"
#include "cuda/share_epilogue.cuh"
#include "cuda/slab_product.cuh"
#include "cuda/variant.h"

namespace switchglu::cuda {

using StreamNotice = Notice<kStreamTokens>;

/// Tokens lie in a stage row by row.
struct StreamStaging {
  static constexpr int kWarps = kStreamWarps;
  static constexpr int kBatch = kTokenTile;
  static constexpr int kRunPitch = kRunBytes;

  __device__ static int slabs(const Tiling& tiling) { return tiling.stage_slabs; }
  __device__ static int piece_at(const Tiling& tiling, int token, int piece) {
    return token * tiling.token_pitch + piece * 16;
  }
};

/// One warp's share of a tile.
template <class V>
class StreamShare {
 public:
  static constexpr int kTiles = 1;
  static constexpr bool kRounds = false;

  __device__ StreamShare(const Chain& chain, const Assignment& tile, int warp)
      : chain_(chain), tile_(tile), warp_(warp) {}

  __device__ __forceinline__ void run(Ring& ring) {
    if (tile_.expert != Routing::kNoExpert)
      multiply(ring, chain_.products[tile_.link].layout.slabs);
    const Assignment tile = tile_.read_again();
    ShareEpilogue<typename V::X, StreamShare>(chain_.products[tile.link], tile,
                                              tile.column * kStreamWarps + warp_)
        .run(*this);
    if (is_awaited(chain_, tile)) report(chain_, tile, 1);
  }

  __device__ static float2 gains(int /*strip*/) { return {1, 1}; }

  template <bool kHot, class Finish>
  __device__ __forceinline__ void for_each_batch(const Finish& finish) const {
#pragma unroll
    for (int first = 0; first < kStreamTokens; first += kTokenTile) {
      if (first >= tile_.count) break;
      finish(first,
             [&](int strip, int i) { return slab_product_.sums[strip][first / kTokenTile][i]; });
    }
  }

 private:
  __device__ __forceinline__ void multiply(Ring& ring, int slabs) {
    // The two products' stages are alike, and the first's geometry needs no look-up.
    const Tiling& tiling = chain_.products[0].tiling;
    const Slab slab = V::slab(chain_.products[0].layout);
    for (int left = slabs; left > 0; left -= tiling.stage_slabs) {
      const Stage stage = ring.next();
      const Operands operands{
          stage.data + tiling.slabs_at + warp_ * kWarpStrips * tiling.strip_pitch,
          tiling.strip_pitch, stage.data, tiling.token_pitch, ceil_div(tile_.count, kTokenTile)};
      if (tile_.count <= kTokenTile) {
        slab_product_.template add<1>(slab, operands, min(left, tiling.stage_slabs));
      } else {
        slab_product_.add(slab, operands, min(left, tiling.stage_slabs));
      }
      ring.release(stage);
    }
  }

  const Chain& chain_;
  const Assignment& tile_;
  const int warp_;
  SlabProduct<V, kWarpStrips, kStreamTokens / kTokenTile> slab_product_;
};

template <class V>
__global__ void __launch_bounds__(kStreamThreads, kStreamBlocks)
    stream_kernel(const __grid_constant__ Chain chain) {
  extern __shared__ __align__(128) std::byte stages[];
  __shared__ StreamNotice board[kNotices];
  __shared__ Ring::Barriers stage_barriers, notice_barriers;
  static_assert(sizeof(board) + 2 * sizeof(Ring::Barriers) <= kStreamOverheadBytes);

  const Tiling& tiling = chain.products[0].tiling;
  Ring ring(stages, stage_barriers, tiling.stages, tiling.stage_bytes);
  Ring notices(board, notice_barriers, kNotices, sizeof(board[0]));
  ring.init(threadIdx.x, kFetchArrivals, kStreamWarps * kWarpSize);
  notices.init(threadIdx.x, kWarpSize, kStreamThreads);
  __syncthreads();
  if (warp_index() == 0) warm_up(chain.products[0]);
  ptx::await_previous_kernel();

  const int warp = warp_index();
  if (warp < kStreamWarps) {
    const auto multiply = [&](const Assignment& tile)
                              SWITCHGLU_INLINED { StreamShare<V>(chain, tile, warp).run(ring); };
    while (read_notice<StreamNotice>(notices, multiply)) continue;
    return;
  }
  Dispatcher<typename V::X, kStreamWarps, StreamNotice> dispatcher(chain, notices);
  while (dispatcher.post()) {
    read_notice<StreamNotice>(notices, [&](const Assignment& tile) {
      const Fetcher<V, StreamStaging> fetcher(chain, tile, 0);
      for (int slab = 0; slab < fetcher.slabs(); slab += tiling.stage_slabs) {
        fetcher.fill(ring.next_free(), slab);
      }
    });
  }
  ptx::wait_for_copies();
}

template <class X>
Entry<Chain> stream_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return stream_kernel<V>; });
}

}  // namespace switchglu::cuda
