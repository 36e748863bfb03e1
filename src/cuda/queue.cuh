#pragma once

// The queue from which resident blocks take tiles: band by band, and within a band column by
// column.
//
// It may hold a chain of two products: all of gate and up's tiles, then down's. A down tile waits
// only for tiles ahead of it, which running blocks have taken, so a kernel cannot deadlock however
// few of its blocks fit on the GPU.

#include "cuda/hidden.cuh"
#include "cuda/notice.cuh"
#include "cuda/ring.cuh"

namespace switchglu::cuda {

/// Whether down's tiles wait for this one.
__device__ inline bool is_awaited(const Chain& chain, const Tile& tile) {
  return tile.link + 1 < chain.length;
}

/// Tells them that so many `warps`, which this one has heard from, have written their hidden
/// values. It takes a microsecond.
__device__ inline void report(const Chain& chain, const Tile& tile, int warps) {
  __syncwarp();
  if (lane_index() == 0) ptx::add_release(chain.progress + tile.job, warps);
}

/// Memory would stand idle until the sort has finished and the first tiles are dispatched. So each
/// block has one warp send for some weights of one of the first pairs, which a tile will need. The
/// routing is ready, since this kernel starts only once the sort has waited for it.
__device__ inline void warm_up(const Product& product) {
  const Tiling& tiling = product.tiling;
  const unsigned pair = blockIdx.x / tiling.warm_blocks;
  if (!product.is_first || pair >= product.routing.pairs()) return;
  const int expert = product.routing.expert(pair);
  if (expert == Routing::kNoExpert) return;
  const std::byte* strips = product.matrices[0].strips + product.layout.strip_at(expert, 0);
  ptx::prefetch_bulk(strips + blockIdx.x % tiling.warm_blocks * tiling.warm_bytes,
                     tiling.warm_bytes);
}

/// One warp takes tiles for a block in which `kWarps` multiply.
template <class X, int kWarps, class Notice>
class Dispatcher {
 public:
  __device__ Dispatcher(const Chain& chain, const Ring& notices)
      : chain_(chain), notices_(notices), jobs_(*chain.schedule.job_count) {}

  /// Posts the next tile's notice once its input is ready. Returns false after the last notice.
  __device__ bool post() {
    const int index = uniform(lane_ == 0 ? atomicAdd(chain_.next_tile, 1) : 0);
    const int first_tiles = jobs_ * chain_.products[0].tiling.columns;
    const int tiles = first_tiles + jobs_ * chain_.products[1].tiling.columns;
    if (index < tiles) {
      const int link = index < first_tiles ? 0 : 1;
      post_tile(link, index - link * first_tiles);
    } else {
      write({}, [](Notice&) {});
    }
    return index < tiles;
  }

 private:
  static constexpr int kTurns = ceil_div(Notice::kTokens, kWarpSize);

  __device__ void post_tile(int link, unsigned index) {
    const Product& product = chain_.products[link];
    const Band band = chain_.schedule.bands[index / product.tiling.columns];
    const unsigned in_band = index - band.first_job * product.tiling.columns;
    const int member = in_band % band.jobs;
    const int skipped = member * band.job_tokens;
    Tile tile{.link = link,
              .job = band.first_job + member,
              .column = static_cast<int>(in_band / band.jobs),
              .expert = band.expert,
              .count = min(band.count - skipped, int{band.job_tokens}),
              .is_shared = band.jobs > 1};

    const auto place_of = [&](int turn) {
      return band.first + skipped + min(turn * kWarpSize + lane_, tile.count - 1);
    };
    ScoredPair pairs[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) pairs[turn] = chain_.schedule.pairs[place_of(turn)];
    StripRanges ranges{};
    if (lane_ < Notice::kStrips && tile.expert != Routing::kNoExpert) {
      const int strip = nearest_strip(product, tile.column * kWarps, lane_);
      ranges = reinterpret_cast<const StripRanges*>(
          product.matrices[lane_ % kWarpStrips]
              .ranges)[tile.expert * product.layout.strips + strip];
    }
    const int writers = chain_.products[0].tiling.columns * kWarps;
    while (link > 0 && ptx::load_acquire(chain_.progress + tile.job) < writers) continue;
    int exponents[kTurns] = {};
    if (kHasExponents<X> && product.x.is_hidden) {
      int any = 0;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        any |= exponents[turn] = product.x.largest[place_of(turn)];
      }
      tile.is_scaled = __any_sync(ptx::kWholeWarp, any != 0);
    }

    write(tile, [&](Notice& notice) {
      if (lane_ < Notice::kStrips) notice.ranges[lane_] = ranges;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int token = turn * kWarpSize + lane_;
        const auto [pair, score] = pairs[turn];
        const int callers_row = static_cast<unsigned>(pair) / product.x.pairs_per_row;
        const int output = is_last(product.epilogue) ? pair : place_of(turn);
        if (token >= Notice::kTokens) break;
        if (kHasExponents<X>) notice.exponents[token] = exponents[turn];
        notice.tokens[token] = {
            row_of<X>(product.x, product.x.is_hidden ? place_of(turn) : callers_row),
            applies_scores(product.epilogue) ? score : 1,
            token < tile.count ? output : Token::kAbsent};
      }
    });
  }

  template <class WriteTokens>
  __device__ void write(const Tile& tile, const WriteTokens& write_tokens) {
    const Stage slot = notices_.next_free();
    auto& notice = *ptx::shared<Notice>(slot.data);
    if (lane_ == 0) notice.tile = tile;
    write_tokens(notice);
    ptx::barrier_arrive(slot.barrier);
  }

  const int lane_ = lane_index();
  const Chain& chain_;
  Ring notices_;
  const int jobs_;
};

/// Calls `visit(assignment)` for the next notice unless it is the last, and returns whether it did.
template <class Notice, class Visit>
__device__ __forceinline__ bool read_notice(Ring& notices, const Visit& visit) {
  const int index = notices.index();
  const Stage slot = notices.next();
  const auto& notice = *ptx::shared<Notice>(slot.data);
  const Tile& tile = notice.tile;
  const int count = uniform(tile.count);
  if (count == 0) return false;
  visit(Assignment{{uniform(tile.link), uniform(tile.job), uniform(tile.column),
                    uniform(tile.expert), count, tile.is_shared, tile.is_scaled},
                   index,
                   notice.tokens,
                   notice.exponents,
                   notice.ranges,
                   &tile});
  notices.release(slot);
  return true;
}

}  // namespace switchglu::cuda
