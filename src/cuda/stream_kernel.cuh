#pragma once

// The product for many tokens: an expert's weights stream past all of its tokens once.
//
// A block owns one job, up to 32 pairs of one expert, and a few blocks of that expert's rows, which
// it does in passes. A warp owns two strips, so that each token that it loads serves both: the same
// rows of gate and up, or 32 rows of one matrix. The warps share the staged tokens.
//
//   a stage:  | warp 0: slab, slab | warp 1 | warp 2 | warp 3 | token 0 | token 1 | ...
//
// Several blocks share a multiprocessor, so memory stays busy while one starts or finishes.

#include "cuda/epilogue.cuh"
#include "cuda/jobs.cuh"
#include "cuda/ring.cuh"
#include "cuda/slab_product.cuh"

namespace switchglu::cuda {

inline constexpr int kStreamThreads = kStreamWarps * kWarpSize;

/// What a block knows of its job's pairs.
struct Roster {
  int pairs[kStreamTokens];
  const void* rows[kStreamTokens];
  float scores[kStreamTokens];
  int exponents[kStreamTokens];
  bool finishes[kStreamTokens];  ///< whether the pair was its token's last
};

template <class V>
class StreamBlock {
  using X = typename V::X;
  using Sums = SlabProduct<V, kStreamStrips, kStreamTokens / kTokenTile>;

 public:
  __device__ StreamBlock(const Product& product, const Job& job, Roster& roster, const Ring& ring)
      : product_(product),
        layout_(product.layout),
        job_(job),
        roster_(roster),
        ring_(ring),
        activates_(product.epilogue == Epilogue::kActivate),
        first_pass_(blockIdx.x * product.tiling.passes),
        end_pass_(min(first_pass_ + product.tiling.passes,
                      ceil_div(layout_.strips, kStreamWarps * (activates_ ? 1 : kStreamStrips)))),
        slabs_(job.expert == Routing::kNoExpert ? 0 : layout_.slabs) {}

  __device__ void run() {
    start();
    for (int pass = first_pass_; pass < end_pass_; ++pass) {
      const RowTerms terms[] = {row_terms(pass, 0), row_terms(pass, 1)};
      Sums sums;
      for (int slab = 0; slab < slabs_; ++slab) {
        const Stage stage = ring_.next();
        if (kHasExponents<X> && has_exponents_) align_tokens(stage, slab);
        sums.add(layout_, stage.data + slabs_at(), stage.data + token_at(0), V::kRowPitch,
                 ceil_div(job_.count, kTokenTile));
        if (ahead_.pass < end_pass_) {
          __syncthreads();
          fetch_weights(stage, ahead_);
          fetch_rows(stage, ahead_);
          advance(ahead_);
        }
      }
      finish_pass(pass, sums, terms);
    }
    if (product_.epilogue == Epilogue::kSum) sum_finished_tokens();
  }

 private:
  struct Position {
    int pass, slab;
    const std::byte* strips[kStreamStrips];
  };

  __device__ Position start_of(int pass) const {
    const auto source = [&](int which) -> const std::byte* {
      const int index = min(strip(pass, which), layout_.strips - 1);
      return product_.matrices[which].strips + layout_.strip_at(job_.expert, index);
    };
    return {pass, 0, {source(0), source(1)}};
  }
  __device__ void advance(Position& position) const {
    if (++position.slab == slabs_) position = start_of(position.pass + 1);
  }

  /// May lie past the matrix in its last pass.
  __device__ int strip(int pass, int which) const {
    const int index = pass * kStreamWarps + warp_;
    return activates_ ? index : kStreamStrips * index + which;
  }
  __device__ int row(int pass, int which) const {
    return strip(pass, which) * kStripRows + lane_ / 4 * 2;
  }
  __device__ RowTerms row_terms(int pass, int which) const {
    if (strip(pass, which) >= layout_.strips) return {};
    return {product_.matrices[which], layout_, job_.expert, row(pass, which)};
  }

  __device__ int slabs_at() const { return warp_ * kStreamStrips * layout_.slab_bytes; }
  __device__ int token_at(int token) const {
    return kStreamWarps * kStreamStrips * layout_.slab_bytes + token * V::kRowPitch;
  }

  __device__ void fetch_weights(const Stage& stage, const Position& at) const {
    fetch_slabs(stage, slabs_at(), layout_, at.strips, at.slab, product_.tiling.policy);
  }

  __device__ void fetch_rows(const Stage& stage, const Position& at) const {
    const auto row = [&](int token) { return static_cast<const X*>(roster_.rows[token]); };
    fetch_tokens<V, kStreamThreads>(stage, token_at(0), product_.x, job_.count, row, at.slab);
  }

  /// Calls `fetch` for the first turn of the ring, and returns where the second starts.
  template <class Fetch>
  __device__ Position fill_ring(const Fetch& fetch) const {
    Position at = start_of(slabs_ == 0 ? end_pass_ : first_pass_);
#pragma unroll 1
    for (int index = 0; index < product_.tiling.stages && at.pass < end_pass_; ++index) {
      fetch(ring_.stage(index), at);
      advance(at);
    }
    return at;
  }

  __device__ void start() {
    fill_ring([&](const Stage& stage, const Position& at) { fetch_weights(stage, at); });
    const int token = threadIdx.x;
    if (token < job_.count) {
      const int pair = roster_.pairs[token];
      const bool scored = product_.epilogue == Epilogue::kSum && slabs_ != 0;
      roster_.rows[token] = row_of<X>(product_.x, pair);
      roster_.scores[token] = scored ? product_.routing.score(pair) : 1;
    }
    __syncthreads();
    if (product_.routing_ready) ptx::await_previous_kernel();
    ahead_ = fill_ring([&](const Stage& stage, const Position& at) { fetch_rows(stage, at); });
    if (kHasExponents<X> && product_.x.exponents != nullptr) load_exponents();
  }

  __device__ void load_exponents() {
    constexpr int kLanes = kStreamThreads / kStreamTokens;
    const int token = threadIdx.x / kLanes;
    const int largest =
        largest_exponent<kLanes>(product_.x, roster_.pairs[min(token, job_.count - 1)]);
    if (threadIdx.x % kLanes == 0) roster_.exponents[token] = largest;
    has_exponents_ = __syncthreads_or(largest) != 0;
  }

  __device__ void align_tokens(const Stage& stage, int slab) const {
#pragma unroll 1
    for (int token = warp_; token < job_.count; token += kStreamWarps) {
      align_exponents<V>(product_.x, roster_.pairs[token], slab, roster_.exponents[token],
                         stage.data + token_at(token));
    }
    __syncthreads();
  }

  /// Calls `finish(token, wanted, first, second)` with this lane's couple of each strip. Whole
  /// warps call it, so a lane whose place is empty repeats the last token, unwanted.
  template <class Finish>
  __device__ void for_each_token(const Sums& sums, const RowTerms (&terms)[2],
                                 const Finish& finish) const {
#pragma unroll
    for (int i = 0; i < kStreamTokens / 4; ++i) {
      const int tile = i / 2;
      if (tile * kTokenTile >= job_.count) break;
      const int place = tile * kTokenTile + lane_ % 4 * 2 + i % 2;
      const int token = min(place, job_.count - 1);
      const int exponent = kHasExponents<X> && has_exponents_ ? roster_.exponents[token] : 0;
      const auto values = [&](int which) {
        const float (&four)[4] = sums.sums[which][tile];
        return terms[which].apply(four[i % 2], four[i % 2 + 2], exponent);
      };
      finish(token, place == token, values(0), values(1));
    }
  }

  __device__ void finish_pass(int pass, const Sums& sums, const RowTerms (&terms)[2]) const {
    const int first = row(pass, 0);
    const int second = row(pass, 1);
    const int end = layout_.padded_rows();
    if (activates_) {
      for_each_token(sums, terms, [&](int token, bool wanted, float2 gate, float2 up) {
        store_hidden<X, 4>(product_.hidden, couple_at(layout_, roster_.pairs[token], first),
                           activate(product_.activation, gate, up), wanted && first < end);
      });
    } else if (product_.epilogue == Epilogue::kStore) {
      for_each_token(sums, terms, [&](int token, bool wanted, float2 a, float2 b) {
        if (!wanted) return;
        store<X>(product_.y, layout_.rows, roster_.pairs[token], first, a);
        store<X>(product_.y, layout_.rows, roster_.pairs[token], second, b);
      });
    } else {
      for_each_token(sums, terms, [&](int token, bool wanted, float2 a, float2 b) {
        const int pair = roster_.pairs[token];
        const float score = roster_.scores[token];
        if (wanted && first < end) keep(product_, pair, first, {score * a.x, score * a.y});
        if (wanted && second < end) keep(product_, pair, second, {score * b.x, score * b.y});
      });
    }
  }

  /// Whichever block finishes a token's last pair adds the token's rows, in the order of its slots:
  /// the same bits every time, and no block ever waits for another.
  __device__ void sum_finished_tokens() const {
    const int top_k = product_.routing.top_k;
    __syncthreads();
    if (static_cast<int>(threadIdx.x) < job_.count) {
      int* counter =
          product_.arrivals + roster_.pairs[threadIdx.x] / top_k * gridDim.x + blockIdx.x;
      roster_.finishes[threadIdx.x] = ptx::count_arrival(counter) == top_k;
    }
    __syncthreads();

    constexpr int kPassRows = kStreamWarps * kStreamStrips * kStripRows;
    const int passes = end_pass_ - first_pass_;
    for (int task = warp_; task < job_.count * passes; task += kStreamWarps) {
      const int first_row = (first_pass_ + task % passes) * kPassRows + 4 * lane_;
      if (!roster_.finishes[task / passes] || first_row >= layout_.rows) continue;
      const int token = roster_.pairs[task / passes] / top_k;
      const float* rows = product_.floats + 2 * couple_at(layout_, token * top_k, first_row);
      float4 sum{};
      for (int first_slot = 0; first_slot < top_k; first_slot += 8) {
        float4 terms[8] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* from = rows + (first_slot + i) * layout_.padded_rows();
          if (first_slot + i < top_k) terms[i] = __ldcg(reinterpret_cast<const float4*>(from));
        }
#pragma unroll
        for (const float4& term : terms) {
          sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
      }
      store<X>(product_.y, layout_.rows, token, first_row, {sum.x, sum.y});
      store<X>(product_.y, layout_.rows, token, first_row + 2, {sum.z, sum.w});
    }
  }

  const Product& product_;
  const Layout& layout_;
  const Job job_;
  Roster& roster_;
  Ring ring_;
  const bool activates_;
  const int first_pass_, end_pass_;
  const int slabs_;  ///< 0 for pairs without an expert, whose rows come out as zeros
  const int warp_ = warp_index();
  const unsigned lane_ = threadIdx.x % kWarpSize;
  Position ahead_;  ///< the next to fetch
  bool has_exponents_ = false;
};

template <class V>
__global__ void __launch_bounds__(kStreamThreads, 4)
    stream_kernel(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) std::byte stages[];
  __shared__ Ring::Barriers barriers;
  __shared__ Roster roster;

  const Ring ring(stages, barriers, product.tiling, threadIdx.x, kStreamWarps);
  if (!product.routing_ready) ptx::await_previous_kernel();
  if (product.epilogue == Epilogue::kActivate) {
    const int threads = gridDim.x * gridDim.y * kStreamThreads;
    const int first = (blockIdx.y * gridDim.x + blockIdx.x) * kStreamThreads + threadIdx.x;
    for (int i = first; i < product.arrival_count; i += threads) product.arrivals[i] = 0;
  }
  const Job job = find_job(product, roster.pairs);
  if (job.count == 0) return;
  __syncthreads();
  StreamBlock<V>(product, job, roster, ring).run();
}

template <class X>
Entry<Product> stream_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return stream_kernel<V>; });
}

}  // namespace switchglu::cuda
