#pragma once

// The products for tens of tokens: an expert's weights stream past all of its tokens once.
//
// A few blocks stay on each multiprocessor and take tiles from a queue. A tile is one job, up to 32
// pairs of one expert, by eight strips. A producer warp fetches one tile after another, so memory
// stays busy across their ends. Four consumer warps own two strips each, so that each token that
// they load serves both: the same rows of gate and up, or 32 rows of one matrix.
//
//   a stage:  | warp 0: strip, strip | warp 1 | warp 2 | warp 3 | token 0 | token 1 | ...
//
// The queue may hold a chain of two products: all of gate and up's tiles, then down's. A down tile
// waits only for tiles ahead of it in the queue, which running blocks have taken, so the kernel
// cannot deadlock however few of its blocks fit on the GPU.

#include "cuda/epilogue.cuh"
#include "cuda/ring.cuh"
#include "cuda/slab_product.cuh"
#include "cuda/variant.cuh"

namespace switchglu::cuda {

/// What the producer tells the consumers, beside a tile's first stage.
struct StreamTile {
  int link;  ///< which product of the chain
  int job;
  int column;
  int expert;
  int count;  ///< 0 once the queue is empty
};

struct StreamNotice {
  StreamTile tile;
  int pairs[kStreamTokens];
};

/// What a job's progress comes to when its hidden rows are ready: one for each warp that writes
/// them and, in float16, one for the alignment of their exponents.
template <class X>
__device__ int ready_progress(const Chain& chain) {
  return chain.products[0].tiling.columns * kStreamWarps + (kHasExponents<X> ? 1 : 0);
}

/// The high half of a job's progress counts the warps whose float16 values overflowed.
inline constexpr int kOverflowed = 1 << 16;

template <class V>
class StreamProducer {
  using X = typename V::X;

 public:
  __device__ StreamProducer(const Chain& chain, Ring& ring, StreamNotice* notices)
      : chain_(chain), schedule_(chain.products[0].schedule), ring_(ring), notices_(notices) {}

  __device__ void run() {
    const int jobs = *schedule_.job_count;
    const int first_tiles = jobs * chain_.products[0].tiling.columns;
    const int tiles =
        first_tiles + (chain_.length > 1 ? jobs * chain_.products[1].tiling.columns : 0);
    while (true) {
      const int index = ptx::uniform(lane_ == 0 ? atomicAdd(chain_.next_tile, 1) : 0);
      if (index >= tiles) break;
      const int link = index < first_tiles ? 0 : 1;
      fetch_tile(link, index - link * first_tiles);
    }
    arrive_empty(announce({}, 0));
    ptx::wait_for_copies();
  }

 private:
  __device__ Stage announce(const StreamTile& tile, int pair) {
    StreamNotice& notice = notices_[ring_.index()];
    const Stage stage = ring_.next_free();
    if (lane_ == 0) notice.tile = tile;
    notice.pairs[lane_] = pair;
    __syncwarp();
    return stage;
  }

  __device__ void fetch_tile(int link, unsigned index) {
    const Product& product = chain_.products[link];
    const Layout& layout = product.layout;
    const Tiling& tiling = product.tiling;
    const int job_index = index / tiling.columns;
    const int column = index % tiling.columns;
    const int* progress = chain_.progress + job_index;
    const int ready = link == 0 ? 0 : ready_progress<X>(chain_);

    const Job job = uniform(schedule_.jobs[job_index]);
    const int pair = schedule_.pairs[job.first + min(lane_, job.count - 1)];
    int seen = link == 0 ? 0 : ptx::load_acquire(progress);
    const auto await_hidden = [&] {
      while (seen % kOverflowed < ready) seen = ptx::load_acquire(progress);
    };
    Stage stage = announce({link, job_index, column, job.expert, job.count}, pair);
    if (job.expert == Routing::kNoExpert) {
      await_hidden();
      return arrive_empty(stage);
    }

    const std::byte* strips[kStreamWarps * kStreamStrips];
#pragma unroll
    for (int i = 0; i < kStreamWarps * kStreamStrips; ++i) {
      const int strip =
          warp_strip(product, column * kStreamWarps + i / kStreamStrips, i % kStreamStrips);
      strips[i] = product.matrices[i % kStreamStrips].strips +
                  layout.strip_at(job.expert, min(strip, layout.strips - 1));
    }
    const auto my_row = reinterpret_cast<std::uintptr_t>(row_of<X>(product.x, pair));
    const auto fetch_tokens = [&](int first) {
      fetch_pieces<X>(stage, product.x, [&](const auto& copy) {
        constexpr int kLanes = kWarpSize / kTokenTile;
        const std::uint32_t tokens = stage.data + kStreamWarps * kStreamStrips * tiling.strip_pitch;
#pragma unroll 1
        for (int tile = 0; tile < job.count; tile += kTokenTile) {
          const int token = tile + lane_ / kLanes;
          const auto* row = reinterpret_cast<const X*>(__shfl_sync(ptx::kWholeWarp, my_row, token));
          if (token >= job.count) continue;
          for_each_piece<V, kLanes>(tokens + token * tiling.token_pitch, row, first,
                                    tiling.stage_slabs, copy);
        }
      });
    };
    for (int first = 0; first < layout.slabs; first += tiling.stage_slabs) {
      if (first > 0) stage = ring_.next_free();
      fetch_slabs<V>(stage, 0, product, strips, first, tiling.stage_slabs);
      await_hidden();
      fetch_tokens(first);
    }
  }

  const Chain& chain_;
  const Schedule& schedule_;
  Ring& ring_;
  StreamNotice* notices_;
  const int lane_ = threadIdx.x % kWarpSize;
};

/// One warp's share of a tile.
template <class V>
class StreamConsumer {
  using X = typename V::X;

 public:
  __device__ StreamConsumer(const Chain& chain, const StreamNotice& notice, int warp)
      : chain_(chain),
        tile_{uniform(notice.tile.link), uniform(notice.tile.job), uniform(notice.tile.column),
              uniform(notice.tile.expert), uniform(notice.tile.count)},
        product_(chain.products[tile_.link]),
        warp_(warp),
        pair_(notice.pairs[lane_]) {}

  /// `stage` is the tile's first.
  __device__ void run(Ring& ring, Stage stage) {
    const bool has_expert = tile_.expert != Routing::kNoExpert;
    const bool sums = product_.epilogue == Epilogue::kSum;
    const float score = sums && has_expert ? product_.routing.score(pair_) : 1;
    const int exponent = row_exponent<X>(product_.x, pair_);

    const Tiling& tiling = product_.tiling;
    const int slabs = has_expert ? product_.layout.slabs : 0;
    for (int first = 0;;) {
      if (has_expert) multiply(stage, min(tiling.stage_slabs, slabs - first));
      ring.release(stage);
      if ((first += tiling.stage_slabs) >= slabs) break;
      stage = ring.next();
    }

    const StripPair strips(product_, tile_.expert, tile_.column * kStreamWarps + warp_);
    const bool overflowed =
        finish_strips<X>(product_, strips, sums_.sums, tile_.count, [&](int token) {
          const auto of_token = [&](auto value) {
            return __shfl_sync(ptx::kWholeWarp, value, token);
          };
          return Destination{of_token(pair_), kHasExponents<X> ? of_token(exponent) : 0,
                             of_token(score)};
        });
    __syncwarp();
    if (product_.epilogue == Epilogue::kActivate) report_hidden(overflowed);
    if (sums) sum_finished_tokens();
  }

 private:
  __device__ void multiply(const Stage& stage, int count) {
    const Tiling& tiling = chain_.products[0].tiling;
    const Slab slab = V::slab(chain_.products[0].layout);
    const Operands operands{stage.data + warp_ * kStreamStrips * tiling.strip_pitch,
                            tiling.strip_pitch,
                            stage.data + kStreamWarps * kStreamStrips * tiling.strip_pitch,
                            tiling.token_pitch, ceil_div(tile_.count, kTokenTile)};
    if (tile_.count <= kTokenTile) {
      sums_.template add<1>(slab, operands, count);
    } else {
      sums_.add(slab, operands, count);
    }
  }

  __device__ void report_hidden(bool overflowed) const {
    int* progress = chain_.progress + tile_.job;
    if constexpr (kHasExponents<X>) {
      const int mine = __any_sync(ptx::kWholeWarp, overflowed) ? kOverflowed + 1 : 1;
      const int all = ptx::uniform(lane_ == 0 ? ptx::add_in_order(progress, mine) : 0);
      if (all % kOverflowed + 1 != ready_progress<X>(chain_)) return;
      __syncwarp();
      for (int token = 0; all >= kOverflowed && token < tile_.count; ++token) {
        align_row(product_.hidden, product_.layout.padded_rows(),
                  __shfl_sync(ptx::kWholeWarp, pair_, token));
      }
      __syncwarp();
    }
    if (lane_ == 0) ptx::add_release(progress, 1);
  }

  /// Whichever warp finishes its 32 columns of a token's last pair adds the token's rows there, in
  /// the order of its slots: the same bits every time, and nobody waits.
  __device__ void sum_finished_tokens() const {
    constexpr int kTokenLanes = kStreamStrips * kStripRows / 4;
    constexpr int kLoads = 8;
    const Layout& layout = product_.layout;
    const int top_k = product_.routing.top_k;
    const int share = tile_.column * kStreamWarps + warp_;
    const int my_token = static_cast<unsigned>(pair_) / top_k;
    int* arrivals = chain_.arrivals + my_token * product_.tiling.columns * kStreamWarps + share;
    unsigned finished = __ballot_sync(
        ptx::kWholeWarp, lane_ < tile_.count && ptx::add_in_order(arrivals, 1) == top_k);
    __syncwarp();

    const int first_row = share * kStreamStrips * kStripRows + lane_ % kTokenLanes * 4;
    while (finished != 0) {
      int place = -1;
#pragma unroll
      for (int team = 0; team < kWarpSize / kTokenLanes; ++team) {
        if (team == lane_ / kTokenLanes) place = __ffs(finished) - 1;
        finished &= finished - 1;
      }
      const int token = __shfl_sync(ptx::kWholeWarp, my_token, place);
      if (place < 0 || first_row >= layout.rows) continue;
      const float* rows = product_.floats + 2 * couple_at(layout, token * top_k, first_row);
      float4 sum{};
      for (int first_slot = 0; first_slot < top_k; first_slot += kLoads) {
        float4 terms[kLoads] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const float* from = rows + (first_slot + i) * layout.padded_rows();
          if (first_slot + i < top_k) terms[i] = __ldcg(reinterpret_cast<const float4*>(from));
        }
#pragma unroll
        for (const float4& term : terms) {
          sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
      }
      store<X>(product_.y, layout.rows, token, first_row, {sum.x, sum.y});
      store<X>(product_.y, layout.rows, token, first_row + 2, {sum.z, sum.w});
    }
  }

  const int lane_ = threadIdx.x % kWarpSize;
  const Chain& chain_;
  const StreamTile tile_;
  const Product& product_;
  const int warp_;
  const int pair_;  ///< number `lane_` of the job, or its last
  SlabProduct<V, kStreamStrips, kStreamTokens / kTokenTile> sums_;
};

template <class V>
__global__ void __launch_bounds__(kStreamThreads, kStreamBlocks)
    stream_kernel(const __grid_constant__ Chain chain) {
  static_assert(kStreamTokens == kWarpSize, "a lane holds one pair");
  extern __shared__ __align__(128) std::byte stages[];
  __shared__ Ring::Barriers barriers[2];
  __shared__ StreamNotice notices[kMaxStages];

  const int warp = warp_index();
  Ring ring(stages, barriers[0], chain.products[0].tiling, threadIdx.x, 1);
  ring.init_releases(threadIdx.x, kStreamWarps);
  __syncthreads();
  ptx::await_previous_kernel();
  if (warp == kStreamWarps) return StreamProducer<V>(chain, ring, notices).run();
  while (true) {
    const StreamNotice& notice = notices[ring.index()];
    const Stage stage = ring.next();
    if (uniform(notice.tile.count) == 0) return;
    StreamConsumer<V>(chain, notice, warp).run(ring, stage);
  }
}

template <class X>
Entry<Chain> stream_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return stream_kernel<V>; });
}

}  // namespace switchglu::cuda
