#pragma once

// The product for a token or two, where the time goes to waiting rather than to reading.
//
// A block owns 16 outputs. It has one *slot* for each strip that goes into them: gate's and up's of
// one pair, or down's of each of a token's pairs. A slot's warps split the strip's slabs, and each
// has a ring of its own, so that a small layer is in flight all at once and nothing waits on
// another block.
//
//               slabs ->
//   slot 0   | warp 0 | warp 1 |  \
//   slot 1   | warp 2 | warp 3 |   >  shared memory  ->  activation or sum  ->  16 outputs
//   ...                           /
//
// The down product starts while gate and up still run, and has its weights by the time they finish.

#include "cuda/epilogue.cuh"
#include "cuda/ring.cuh"
#include "cuda/slab_product.cuh"

namespace switchglu::cuda {

/// One warp's share of a strip.
struct Share {
  int pair;
  int matrix;
  int first_slab;
  int slabs;
};

/// The scaled sums of this lane's two rows over the warp's share.
template <class V>
__device__ float2 multiply_share(const Product& product, const Share& share, Ring ring) {
  const Layout& layout = product.layout;
  const int lane = threadIdx.x % kWarpSize;
  const int ahead = min(product.tiling.stages, share.slabs);

  const auto* row = row_of<typename V::X>(product.x, share.pair);
  const auto fetch_token = [&](const Stage& stage, int index) {
    fetch_tokens<V, kWarpSize>(
        stage, layout.slab_bytes, product.x, 1, [&](int) { return row; }, share.first_slab + index);
  };
  const auto await_token = [&] {
    ptx::await_previous_kernel();
#pragma unroll 1
    for (int index = 0; index < ahead; ++index) fetch_token(ring.stage(index), index);
  };

  if (!product.routing_ready) await_token();
  const int expert = product.routing.expert(share.pair);
  if (expert == Routing::kNoExpert) {
    ptx::await_previous_kernel();
    ptx::wait_for_copies();
    return {};
  }
  const Matrix& matrix = product.matrices[share.matrix];
  const std::byte* const strip[] = {matrix.strips + layout.strip_at(expert, blockIdx.x)};
#pragma unroll 1
  for (int index = 0; index < ahead; ++index) {
    fetch_slabs(ring.stage(index), 0, layout, strip, share.first_slab + index,
                product.tiling.policy);
  }
  const float score = product.epilogue == Epilogue::kSum ? product.routing.score(share.pair) : 1;
  RowTerms terms(matrix, layout, expert, blockIdx.x * kStripRows + lane / 4 * 2);
  if (product.routing_ready) await_token();

  int exponent = 0;
  if (kHasExponents<typename V::X> && product.x.exponents != nullptr) {
    exponent = largest_exponent<kWarpSize>(product.x, share.pair);
  }
  SlabProduct<V, 1, 1> slab_product;
  for (int index = 0; index < share.slabs; ++index) {
    const Stage stage = ring.next();
    const std::uint32_t staged_row = stage.data + layout.slab_bytes;
    if (exponent != 0) {
      align_exponents<V>(product.x, share.pair, share.first_slab + index, exponent, staged_row);
      __syncwarp();
    }
    slab_product.add(layout, stage.data, staged_row, 0, 1);  // the one token in all eight places
    if (index + ahead < share.slabs) {
      __syncwarp();
      fetch_slabs(stage, 0, layout, strip, share.first_slab + index + ahead, product.tiling.policy);
      fetch_token(stage, index + ahead);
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
  const int warp = warp_index();
  const int warps = blockDim.x / kWarpSize;
  const Ring ring(rings + warp * tiling.stages * tiling.stage_bytes, barriers[warp], tiling, lane,
                  1);
  __syncwarp();

  const bool sums_slots = product.epilogue == Epilogue::kSum;
  const int y_row = blockIdx.y;
  const int slot = warp / tiling.split;
  const int part = warp % tiling.split;
  const int first_slab = part * layout.slabs / tiling.split;
  const Share share{.pair = sums_slots ? y_row * product.routing.top_k + slot : y_row,
                    .matrix = sums_slots ? 0 : slot,
                    .first_slab = first_slab,
                    .slabs = (part + 1) * layout.slabs / tiling.split - first_slab};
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
    const float2 values =
        activate(product.activation, total(0, tiling.split), total(tiling.split, warps));
    store_hidden<X, 4>(product.hidden, couple_at(layout, y_row, row), values, writes);
    return;
  }
  const float2 values = total(0, warps);
  if (!writes) return;
  if (product.epilogue == Epilogue::kKeep) {
    keep(product, y_row, row, values);
  } else {
    store<X>(product.y, layout.rows, y_row, row, values);
  }
}

template <class X>
Entry<Product> latency_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) { return latency_kernel<V>; });
}

}  // namespace switchglu::cuda
