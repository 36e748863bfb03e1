#pragma once

// The product for a few tokens, where the time goes to waiting rather than to reading.
//
// A block owns 16 outputs. It has one *slot* for each strip that goes into them: gate's and up's of
// one pair, or down's of each of a token's pairs. A slot's warps split the strip's slabs, and each
// has a ring of its own, so that a small layer is in flight all at once and nothing waits on
// another block.
//
//               slabs ->
//   slot 0   | warp 0 | warp 1 |  --+
//   slot 1   | warp 2 | warp 3 |  --+->  shared memory  ->  activation or sum  ->  16 outputs
//
// Blocks of the same outputs start together, so tokens that share an expert share it in the L2
// cache. The down product starts while gate and up still run, and has its first weights by the time
// they finish.

#include "cuda/epilogue.cuh"
#include "cuda/ring.cuh"
#include "cuda/token_product.cuh"
#include "cuda/variant.h"

namespace switchglu::cuda {

/// One warp's segment of a strip.
struct Segment {
  int pair;
  int x_row;
  int matrix;
  int strip;
  int first_slab;
  int end_slab;
};

/// One warp's ring. A stage has some slabs of its strip, then the token's columns that go with
/// them.
template <class V>
class SegmentRing {
  using X = typename V::X;
  using Loop = TokenProduct<V>;

 public:
  __device__ SegmentRing(const Product& product, const Segment& segment, const Ring& ring)
      : product_(product), tiling_(product.tiling), segment_(segment), ring_(ring) {}

  /// This lane's part of its two rows' results.
  __device__ __forceinline__ float2 multiply() {
    const Layout& layout = product_.layout;
    const Matrix& matrix = product_.matrices[segment_.matrix];
    const bool is_first = product_.is_first;
    if (is_first) ptx::wait_for_previous_kernel();
    const int expert = product_.routing.expert(segment_.pair);
    // A multiprocessor's requests are served in order. So the token goes ahead of the weights
    // unless it has to wait, and the next kernel starts once these weights are ahead of its own.
    if (is_first) fetch_tokens();
    if (expert == Routing::kNoExpert) {
      ptx::await_previous_kernel();
      ptx::wait_for_copies();
      return {};
    }
    strip_ = matrix.strips + layout.strip_at(expert, segment_.strip);
    fill_ring([&](const Stage& stage, int first) { fetch_weights(stage, first); });
    const float score =
        applies_scores(product_.epilogue) ? product_.routing.score(segment_.pair) : 1;
    RowTerms terms(matrix, layout, expert, segment_.strip * kStripRows + lane_index() / 4 * 2);
    if (!is_first) {
      ptx::wait_for_previous_kernel();
      fetch_tokens();
      // The ring has long been full, so memory would stand idle until its first stage is free.
      if (const int next = segment_.first_slab + turn_; next < segment_.end_slab) {
        ptx::prefetch_bulk(strip_ + next * slab_.bytes, bytes_of(next, 1));
      }
    }
    ptx::start_next_kernel();

    const int exponent =
        kHasExponents<X> && product_.x.is_hidden
            ? largest_exponent(product_.x, segment_.pair, segment_.first_slab * V::kSlabColumns,
                               segment_.end_slab * V::kSlabColumns)
            : 0;
    const float2 sums = add_stages(exponent);
    if (segment_.first_slab != 0 || lane_index() % 4 != 0) terms.bias = {};
    const float gain = exp2_of(exponent);
    return times(terms.apply(sums, {gain, gain}), {score, score});
  }

 private:
  __device__ __forceinline__ float2 add_stages(int exponent) {
    Loop loop;
#pragma unroll 1
    for (int first = segment_.first_slab; first < segment_.end_slab; first += tiling_.stage_slabs) {
      const Stage stage = ring_.next();
      if (exponent != 0) {
        stage_token_slowly(stage, first, exponent);
        __syncwarp();
      }
      loop.add(slab_, stage.data, stage.data + tiling_.strip_pitch, slabs_from(first));
      if (first + turn_ < segment_.end_slab) {
        __syncwarp();
        fetch_token(stage, first + turn_);
        fetch_weights(stage, first + turn_);
      }
    }
    return loop.sums();
  }

  template <class Fetch>
  __device__ __forceinline__ void fill_ring(const Fetch& fetch) const {
    const int end = min(segment_.first_slab + turn_, segment_.end_slab);
#pragma unroll 1
    for (int first = segment_.first_slab, index = 0; first < end; first += tiling_.stage_slabs) {
      fetch(ring_.stage(index++), first);
    }
  }

  __device__ __forceinline__ void fetch_tokens() const {
    fill_ring([&](const Stage& stage, int first) { fetch_token(stage, first); });
  }

  __device__ int slabs_from(int first) const {
    return min(tiling_.stage_slabs, segment_.end_slab - first);
  }
  __device__ int bytes_of(int first, int count) const {
    return min(count * slab_.bytes, product_.layout.strip_bytes - first * slab_.bytes);
  }

  __device__ void fetch_weights(const Stage& stage, int first) const {
    fetch_strips(stage, 0, 0, {strip_}, first * slab_.bytes, bytes_of(first, slabs_from(first)),
                 false);
  }

  /// Calls `copy(to, column)` for each of this lane's pieces of the token.
  template <int kUnroll, class Copy>
  __device__ __forceinline__ void for_each_piece(const Stage& stage, int first,
                                                 const Copy& copy) const {
    const int pieces = slabs_from(first) * (V::kSlabColumns / Loop::kPieceColumns);
#pragma unroll kUnroll
    for (int skipped = 0; skipped < Loop::kMostPieces; skipped += kWarpSize) {
      const int piece = skipped + lane_index();
      if (piece >= pieces) continue;
      copy(stage.data + tiling_.strip_pitch + Loop::piece_at(piece),
           first * V::kSlabColumns + piece * Loop::kPieceColumns);
    }
  }

  __device__ __forceinline__ void fetch_token(const Stage& stage, int first) const {
    if (!product_.x.vectorized) {
      stage_token_slowly(stage, first, 0);
      return ptx::barrier_arrive(stage.barrier);
    }
    for_each_piece<4>(stage, first, [&](std::uint32_t to, unsigned column) {
      ptx::copy_16(to, row_ + column, column < product_.x.pitch);
    });
    ptx::barrier_arrive_after_copies(stage.barrier);
  }

  __device__ __forceinline__ void stage_token_slowly(const Stage& stage, int first,
                                                     int exponent) const {
    for_each_piece<1>(stage, first, [&](std::uint32_t to, int column) {
      stage_slowly(to, product_.x, row_, column, exponent);
    });
  }

  const Product& product_;
  const Tiling& tiling_;
  const Segment segment_;
  Ring ring_;
  const Slab slab_ = V::slab(product_.layout);
  const int turn_ = tiling_.stages * tiling_.stage_slabs;  ///< slabs in the ring
  const X* row_ = row_of<X>(product_.x, segment_.x_row);
  const std::byte* strip_ = nullptr;
};

/// In a fixed order: over up to `kMost` warps, then over a couple's four lanes.
template <int kMost>
__device__ float2 add_parts(const float2 (*parts)[kWarpSize], int warps) {
  float2 sum{};
#pragma unroll
  for (int warp = 0; warp < kMost; ++warp) {
    const float2 term = warp < warps ? parts[warp][lane_index()] : float2{};
    sum = {sum.x + term.x, sum.y + term.y};
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    sum.x += __shfl_xor_sync(ptx::kWholeWarp, sum.x, distance);
    sum.y += __shfl_xor_sync(ptx::kWholeWarp, sum.y, distance);
  }
  return sum;
}

template <class V>
__global__ void __launch_bounds__(kLatencyMaxWarps* kWarpSize, sizeof(typename V::X) == 2 ? 2 : 1)
    latency_kernel(const __grid_constant__ Product product) {
  using X = typename V::X;
  extern __shared__ __align__(128) std::byte rings[];
  __shared__ Ring::Barriers barriers[kLatencyMaxWarps];
  __shared__ float2 parts[kLatencyMaxWarps][kWarpSize];
  static_assert(sizeof(barriers) + sizeof(parts) <= kLatencyOverheadBytes);

  const Layout& layout = product.layout;
  const Tiling& tiling = product.tiling;
  const int lane = lane_index();
  const int part = uniform(threadIdx.y);
  const int slot = uniform(threadIdx.z);
  const int slot_warps = blockDim.y;
  const int warp = slot * slot_warps + part;
  const int warps = blockDim.z * slot_warps;
  const Ring ring(rings + warp * tiling.stages * tiling.stage_bytes, barriers[warp], tiling.stages,
                  tiling.stage_bytes);
  ring.init(lane, kFetchArrivals);
  __syncwarp();

  const bool sums_slots = product.epilogue == Epilogue::kSum;
  const int token = blockIdx.y;
  const int pair = token * product.routing.top_k + (sums_slots ? slot : blockIdx.x);
  const int y_row = sums_slots ? token : pair;
  const Segment segment{.pair = pair,
                        .x_row = product.x.pairs_per_row == 1 ? pair : token,
                        .matrix = sums_slots ? 0 : slot,
                        .strip = static_cast<int>(blockIdx.z),
                        .first_slab = part * tiling.segment_slabs,
                        .end_slab = min((part + 1) * tiling.segment_slabs, layout.slabs)};
  parts[warp][lane] = SegmentRing<V>(product, segment, ring).multiply();
  __syncthreads();
  if (warp != 0) return;

  const int row = segment.strip * kStripRows + lane / 4 * 2;
  const bool writes = lane % 4 == 0;
  if (product.epilogue == Epilogue::kActivate) {
    const float2 values =
        activate(product.activation, add_parts<kLatencyMaxWarps / 2>(parts, slot_warps),
                 add_parts<kLatencyMaxWarps / 2>(parts + slot_warps, slot_warps));
    store_hidden<X, 4>(product.hidden, layout.padded_rows(), writes ? y_row : -1, row, values);
    return;
  }
  const float2 values = add_parts<kLatencyMaxWarps>(parts, warps);
  if (!writes) return;
  if (product.epilogue == Epilogue::kKeep || product.epilogue == Epilogue::kWeigh) {
    *reinterpret_cast<float2*>(product.floats + y_row * layout.padded_rows() + row) = values;
  } else {
    store<X>(product.y, layout.rows, y_row, row, values);
  }
}

template <class X>
Entry<Product> latency_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return latency_kernel<V>; });
}

}  // namespace switchglu::cuda
