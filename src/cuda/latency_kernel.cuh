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
// The down product starts while gate and up still run, and has its weights by the time they finish.

#include "cuda/epilogue.cuh"
#include "cuda/ring.cuh"
#include "cuda/slab_product.cuh"
#include "cuda/variant.cuh"

namespace switchglu::cuda {

/// One warp's share of a strip.
struct Share {
  int pair;
  int x_row;
  int matrix;
  int first_slab;
  int end_slab;
};

/// The scaled sums of this lane's two rows over the warp's share.
template <class V>
__device__ float2 multiply_share(const Product& product, const Share& share, Ring ring) {
  using X = typename V::X;
  const Layout& layout = product.layout;
  const Tiling& tiling = product.tiling;
  const Matrix& matrix = product.matrices[share.matrix];
  const X* row =
      static_cast<const X*>(product.x.data) + std::int64_t{share.x_row} * product.x.pitch;
  const int turn = tiling.stages * tiling.stage_slabs;
  const auto slabs_from = [&](int first) {
    return min(tiling.stage_slabs, share.end_slab - first);
  };
  const auto fill_ring = [&](const auto& fetch) {
    const int end = min(share.first_slab + turn, share.end_slab);
#pragma unroll 1
    for (int first = share.first_slab, index = 0; first < end; first += tiling.stage_slabs) {
      fetch(ring.stage(index++), first);
    }
  };

  const auto fetch_token = [&](const Stage& stage, int first) {
    fetch_pieces<X>(stage, product.x, [&](const auto& copy) {
      for_each_piece<V, kWarpSize>(stage.data + tiling.strip_pitch, row, first, slabs_from(first),
                                   copy);
    });
  };

  if (!product.routing_ready) ptx::wait_for_previous_kernel();
  const int expert = product.routing.expert(share.pair);
  if (expert == Routing::kNoExpert) {
    ptx::await_previous_kernel();
    return {};
  }
  const std::byte* const strip[] = {matrix.strips + layout.strip_at(expert, blockIdx.x)};
  const auto fetch_weights = [&](const Stage& stage, int first) {
    fetch_slabs<V>(stage, 0, product, strip, first, slabs_from(first));
  };
  // A multiprocessor's requests are served in order. So the token goes ahead of the weights unless
  // it has to wait, and the next kernel starts once these weights are ahead of its own.
  fill_ring([&](const Stage& stage, int first) {
    if (!product.routing_ready) fetch_token(stage, first);
    fetch_weights(stage, first);
  });
  const float score = product.epilogue == Epilogue::kSum ? product.routing.score(share.pair) : 1;
  RowTerms terms(matrix, layout, expert, blockIdx.x * kStripRows + threadIdx.x % kWarpSize / 4 * 2);
  if (product.routing_ready) {
    ptx::wait_for_previous_kernel();
    fill_ring(fetch_token);
  }
  ptx::start_next_kernel();

  int exponent = 0;
  if (kHasExponents<X> && product.x.exponents != nullptr) {
    exponent = largest_exponent(product.x, share.pair);
  }
  SlabProduct<V, 1, 1> slab_product;
#pragma unroll 1
  for (int first = share.first_slab; first < share.end_slab; first += tiling.stage_slabs) {
    const Stage stage = ring.next();
    const std::uint32_t token = stage.data + tiling.strip_pitch;
    if (exponent != 0) {
      align_exponents(product.x, share.pair, first * V::kSlabColumns,
                      slabs_from(first) * V::kSlabColumns, exponent, ptx::shared<Float16>(token));
      __syncwarp();
    }
    // With a pitch of 0, the one token takes all eight places.
    slab_product.add(V::slab(layout), {stage.data, 0, token, 0, 1}, slabs_from(first));
    if (first + turn < share.end_slab) {
      __syncwarp();
      fetch_token(stage, first + turn);
      fetch_weights(stage, first + turn);
    }
  }
  if (share.first_slab != 0) terms.bias = {};
  const float2 sums = terms.apply(slab_product.sums[0][0][0], slab_product.sums[0][0][2], exponent);
  return {score * sums.x, score * sums.y};
}

template <class V>
__global__ void __launch_bounds__(kLatencyMaxWarps* kWarpSize, 2)
    latency_kernel(const __grid_constant__ Product product) {
  using X = typename V::X;
  extern __shared__ __align__(128) std::byte rings[];
  __shared__ Ring::Barriers barriers[kLatencyMaxWarps];
  __shared__ float2 shares[kLatencyMaxWarps][kStripRows / 2];

  const Layout& layout = product.layout;
  const Tiling& tiling = product.tiling;
  const int lane = threadIdx.x % kWarpSize;
  const int part = uniform(threadIdx.y);
  const int slot = uniform(threadIdx.z);
  const int parts = blockDim.y;
  const int warp = slot * parts + part;
  const int warps = blockDim.z * parts;
  const Ring ring(rings + warp * tiling.stages * tiling.stage_bytes, barriers[warp], tiling, lane,
                  1);
  __syncwarp();

  const bool sums_slots = product.epilogue == Epilogue::kSum;
  const int token = blockIdx.z;
  const int pair = token * product.routing.top_k + (sums_slots ? slot : blockIdx.y);
  const int y_row = sums_slots ? token : pair;
  const Share share{.pair = pair,
                    .x_row = product.x.pairs_per_row == 1 ? pair : token,
                    .matrix = sums_slots ? 0 : slot,
                    .first_slab = part * tiling.share_slabs,
                    .end_slab = min((part + 1) * tiling.share_slabs, layout.slabs)};
  const float2 mine = multiply_share<V>(product, share, ring);
  if (lane % 4 == 0) shares[warp][lane / 4] = mine;
  __syncthreads();
  if (warp != 0) return;

  // A couple's four lanes each add every fourth share, in a fixed order.
  const auto total = [&](int first_warp, int end_warp) {
    float2 sum{};
#pragma unroll
    for (int i = 0; i < kLatencyMaxWarps; i += 4) {
      const int from = first_warp + i + lane % 4;
      const float2 term = from < end_warp ? shares[from][lane / 4] : float2{};
      sum = {sum.x + term.x, sum.y + term.y};
    }
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      sum.x += __shfl_xor_sync(ptx::kWholeWarp, sum.x, distance);
      sum.y += __shfl_xor_sync(ptx::kWholeWarp, sum.y, distance);
    }
    return sum;
  };
  const int row = blockIdx.x * kStripRows + lane / 4 * 2;
  const bool writes = lane % 4 == 0;
  if (product.epilogue == Epilogue::kActivate) {
    const float2 values = activate(product.activation, total(0, parts), total(parts, warps));
    store_hidden<X, 4>(product.hidden, couple_at(layout, y_row, row), values, writes);
    return;
  }
  const float2 values = total(0, warps);
  if (!writes) return;
  if (product.epilogue == Epilogue::kKeep) {
    reinterpret_cast<float2*>(product.floats)[couple_at(layout, y_row, row)] = values;
  } else {
    store<X>(product.y, layout.rows, y_row, row, values);
  }
}

template <class X>
Entry<Product> latency_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return latency_kernel<V>; });
}

}  // namespace switchglu::cuda
