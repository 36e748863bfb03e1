#pragma once

// The split-K GEMV for a few tokens, whose time goes to latency rather than to bandwidth. `plan`
// calls it "latency". It needs no sort, and dequantizes an expert once for each of its tokens.
//
// A block owns 16 outputs. It has one *slot* for each N-tile that goes into them: gate's and up's
// of one pair, or down's of each of a token's pairs. A slot's warps split K, and each has a
// pipeline of its own, so a small layer is in flight all at once and no block waits for another.
//
//               K-tiles ->
//   slot 0   | warp 0 | warp 1 |  --+
//   slot 1   | warp 2 | warp 3 |  --+->  shared memory  ->  activation or sum  ->  16 outputs
//
// Blocks of the same outputs start together, so tokens that share an expert share it in the L2
// cache. Under PDL the down GEMV starts while gate and up still run, and has its first weights by
// the time that they finish.

#include "cuda/dequant/scales.cuh"
#include "cuda/gemm/deferred_norm.cuh"
#include "cuda/gemm/epilogue.cuh"

namespace switchglu::cuda {

/// Returns where a token's 16-byte chunk number `chunk` is staged. The swizzle puts the same chunk
/// of eight successive scale steps in different banks.
__device__ inline int chunk_offset(unsigned chunk) { return (chunk ^ chunk / 8 % 8) * 16; }

/// A warp's main loop. It scales each group's sum as warp_mma.cuh does, with a zero point as an
/// offset, but the MMA's eight token columns hold eight successive scale steps of the one token:
///
///                      column 0    1    2   ...   7
///   step 0's codes         [use]   .    .         .
///   step 1's codes           .   [use]  .         .
///   ...
///
/// Each step keeps one column of its result, so the token is loaded, summed and scaled once for all
/// eight.
template <class Config>
class GemvMainLoop {
  using Codec = typename Config::Codec;
  using X = typename Config::X;
  using Converter = typename Config::Converter;
  using W = typename Converter::Operand;
  static constexpr int kKTileSteps = Config::kTileK / Config::kScaleK;
  static constexpr int kSubtiles = subtiles_per_k_tile(Config::kBits);
  static constexpr int kSubtileSteps = kSubtileK / Config::kScaleK;
  static constexpr int kMmas = Config::kScaleK / 16;  // in a step

 public:
  static constexpr int kMaxKTiles = kMmaTokens / kKTileSteps;
  static constexpr int kChunkColumns = 16 / sizeof(X);
  static constexpr int kMaxChunks = kMmaTokens * Config::kScaleK / kChunkColumns;

  /// Adds the `count` K-tiles at `k_tiles`, of which there are at most `kMaxKTiles`. They meet
  /// the token from its `first_chunk` on. Where a K-tile has no second subtile, whatever lies there
  /// is finite and meets zeros.
  __device__ void add(const KTileLayout& k_tile, std::uint32_t k_tiles, std::uint32_t token,
                      int count, int first_chunk = 0) {
    const Steps x = load_steps(token, first_chunk, count * kKTileSteps);
    const int owner = threadIdx.x % 4;  // of steps 2 * owner and the next
    // A lane's two steps lie in one K-tile, unless K-tiles have one step and with it no scales.
    const int my_k_tile = 2 * owner / kKTileSteps;
    const ScaleFragment<Config, float2, 1, 2> scales(
        k_tile, k_tiles + min(my_k_tile, count - 1) * k_tile.bytes, 0, 2 * owner % kKTileSteps);
    float x_sums[4] = {};
    if constexpr (Codec::kHasOffsets) sum_tokens<W, kMmas>(x_sums, x.pairs);

    float2 dots[2] = {};
#pragma unroll
    for (int subtile = 0; subtile < kMmaTokens / kSubtileSteps; ++subtile) {
      if (subtile % kSubtiles == 0 && subtile > 0 && subtile / kSubtiles >= count) break;
      std::uint32_t words[Config::kWords];
      load_codes<Codec>(words, k_tile, k_tiles + subtile / kSubtiles * k_tile.bytes,
                        subtile % kSubtiles);
#pragma unroll
      for (int step = subtile * kSubtileSteps; step < (subtile + 1) * kSubtileSteps; ++step) {
        float all[4] = {};
        multiply_step(all, words, step % kSubtileSteps, x);
        if (owner == step / 2) dots[step % 2] = {all[step % 2], all[step % 2 + 2]};
      }
    }

    if (my_k_tile >= count) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales.scale_into(sums_.x, 0, i, false, dots[i].x, x_sums[i]);
      scales.scale_into(sums_.y, 0, i, true, dots[i].y, x_sums[i]);
    }
  }

  /// Returns the sums of rows 2g and 2g + 1. Lanes 4g to 4g + 3 each have a part.
  __device__ float2 sums() const { return sums_; }

 private:
  /// Lane 4g + t has its part of step g.
  struct Steps {
    Packed2<X> pairs[2 * kMmas];
  };

  /// The last of the `count` steps stands in for any past it.
  __device__ static Steps load_steps(std::uint32_t token, int first_chunk, int count) {
    constexpr int kStepChunks = Config::kScaleK / kChunkColumns;
    const int lane = lane_index();
    Steps steps;
    if constexpr (sizeof(X) == 2) {
      constexpr int kMatrices = std::min(kStepChunks, 4);
      const int first = first_chunk + min(lane % 8, count - 1) * kStepChunks + lane / 8 % kMatrices;
#pragma unroll
      for (int i = 0; i < kStepChunks; i += kMatrices) {
        ptx::ldmatrix<kMatrices>(&steps.pairs[i], token + chunk_offset(first + i));
      }
    } else {
      const int first = first_chunk + min(lane / 4, count - 1) * kStepChunks + lane % 4 / 2;
#pragma unroll
      for (int i = 0; i < 2 * kMmas; ++i) {
        steps.pairs[i] = ptx::shared<Packed2<X>>(token + chunk_offset(first + 2 * i))[lane % 2];
      }
    }
    return steps;
  }

  __device__ static void multiply_step(float (&all)[4], const std::uint32_t* words, int step,
                                       const Steps& x) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      Packed2<W> weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = Converter::pair(words, 4 * (step * kMmas + i) + j);
      mma(all, weights, x.pairs + 2 * i);
    }
  }

  float2 sums_{};
};

/// One warp's split of an N-tile.
struct KSplit {
  int pair;
  int x_row;
  int matrix;
  int n_tile;
  int first_k_tile;
  int end_k_tile;
};

/// One warp, which is its own producer. A stage has some K-tiles of its N-tile, then the token's
/// columns that go with them.
template <class Config>
class GemvWarp {
  using X = typename Config::X;
  using Loop = GemvMainLoop<Config>;

 public:
  __device__ GemvWarp(const GemmParams& gemm, const KSplit& split, const Pipeline& pipeline)
      : gemm_(gemm), tiling_(gemm.tiling), split_(split), pipeline_(pipeline) {}

  /// Returns this lane's part of its two rows' results. It calls `after_pdl_wait` once it may read
  /// what earlier kernels wrote.
  template <class Callback>
  __device__ __forceinline__ float2 multiply(const Callback& after_pdl_wait) {
    const Layout& layout = gemm_.layout;
    const WeightParts& matrix = gemm_.weights[split_.matrix];
    const bool is_first = gemm_.is_first;
    if (is_first) ptx::pdl_wait();
    const int expert = gemm_.routing.expert(split_.pair);
    // An SM's requests are served in order. So the token goes ahead of the weights
    // unless it has to wait, and the next kernel starts once these weights are ahead of its own.
    if (is_first) load_all_tokens();
    if (expert == kNoId) {
      ptx::pdl_wait_and_trigger();
      after_pdl_wait();
      ptx::cp_async_wait_all();
      return {};
    }
    n_tile_ = matrix.of_expert(matrix.tiles, expert) + layout.n_tile_start(split_.n_tile);
    fill_pipeline([&](const Stage& stage, int first) { load_k_tiles(stage, first); });
    const float score = applies_scores(gemm_.epilogue) ? gemm_.routing.score(split_.pair) : 1;
    ScaleAndBias scale_and_bias(matrix, expert, split_.n_tile * kTileN + lane_index() / 4 * 2);
    if (!is_first) {
      if (!gemm_.shares_input) ptx::pdl_wait();
      load_all_tokens();
      // The pipeline has long been full, so DRAM would stand idle until its first stage is free.
      if (const int next = split_.first_k_tile + pipeline_k_tiles_; next < split_.end_k_tile) {
        ptx::prefetch_l2(n_tile_ + next * k_tile_.bytes, bytes_of(next, 1));
      }
    }
    ptx::pdl_trigger();
    after_pdl_wait();
    const float norm = kDefersNorms<X> ? inverse_rms(gemm_.norms.input, split_.x_row) : 1;

    const int exponent =
        kHasExponents<X> && gemm_.x.is_intermediate
            ? largest_exponent(gemm_.x, split_.pair, split_.first_k_tile * Config::kTileK,
                               split_.end_k_tile * Config::kTileK)
            : 0;
    const float2 sums = add_stages(exponent);
    if (split_.first_k_tile != 0 || lane_index() % 4 != 0) scale_and_bias.bias = {};
    const float input_scale = norm * exp2_of(exponent);
    return times(scale_and_bias.apply(sums, {input_scale, input_scale}), {score, score});
  }

 private:
  __device__ __forceinline__ float2 add_stages(int exponent) {
    Loop loop;
#pragma unroll 1
    for (int first = split_.first_k_tile; first < split_.end_k_tile;
         first += tiling_.stage_k_tiles) {
      const Stage stage = pipeline_.consumer_wait();
      if (exponent != 0) {
        load_token_slowly(stage, first, exponent);
        __syncwarp();
      }
      loop.add(k_tile_, stage.data, stage.data + tiling_.n_tile_stride, k_tiles_from(first));
      if (first + pipeline_k_tiles_ < split_.end_k_tile) {
        __syncwarp();
        load_token(stage, first + pipeline_k_tiles_);
        load_k_tiles(stage, first + pipeline_k_tiles_);
      }
    }
    return loop.sums();
  }

  template <class Fetch>
  __device__ __forceinline__ void fill_pipeline(const Fetch& load) const {
    const int end = min(split_.first_k_tile + pipeline_k_tiles_, split_.end_k_tile);
#pragma unroll 1
    for (int first = split_.first_k_tile, index = 0; first < end; first += tiling_.stage_k_tiles) {
      load(pipeline_.stage(index++), first);
    }
  }

  __device__ __forceinline__ void load_all_tokens() const {
    fill_pipeline([&](const Stage& stage, int first) { load_token(stage, first); });
  }

  __device__ int k_tiles_from(int first) const {
    return min(tiling_.stage_k_tiles, split_.end_k_tile - first);
  }
  __device__ int bytes_of(int first, int count) const {
    return min(count * k_tile_.bytes, gemm_.layout.n_tile_bytes - first * k_tile_.bytes);
  }

  __device__ void load_k_tiles(const Stage& stage, int first) const {
    load_weights(stage, 0, 0, {n_tile_}, first * k_tile_.bytes,
                 bytes_of(first, k_tiles_from(first)), false);
  }

  /// Calls `copy(to, column)` for each of this lane's chunks of the token.
  template <int kUnroll, class Copy>
  __device__ __forceinline__ void for_each_chunk(const Stage& stage, int first,
                                                 const Copy& copy) const {
    const int chunks = k_tiles_from(first) * (Config::kTileK / Loop::kChunkColumns);
#pragma unroll kUnroll
    for (int skipped = 0; skipped < Loop::kMaxChunks; skipped += kWarpSize) {
      const int chunk = skipped + lane_index();
      if (chunk >= chunks) continue;
      copy(stage.data + tiling_.n_tile_stride + chunk_offset(chunk),
           first * Config::kTileK + chunk * Loop::kChunkColumns);
    }
  }

  __device__ __forceinline__ void load_token(const Stage& stage, int first) const {
    if (!gemm_.x.vectorized) {
      load_token_slowly(stage, first, 0);
      return ptx::mbarrier_arrive(stage.barrier);
    }
    for_each_chunk<4>(stage, first, [&](std::uint32_t to, unsigned column) {
      ptx::cp_async_16(to, row_ + column, column < gemm_.x.stride);
    });
    ptx::cp_async_mbarrier_arrive(stage.barrier);
  }

  __device__ __forceinline__ void load_token_slowly(const Stage& stage, int first,
                                                    int exponent) const {
    for_each_chunk<1>(stage, first, [&](std::uint32_t to, int column) {
      load_chunk_slowly(to, gemm_.x, row_, column, exponent);
    });
  }

  const GemmParams& gemm_;
  const Tiling& tiling_;
  const KSplit split_;
  Pipeline pipeline_;
  const KTileLayout k_tile_ = Config::k_tile(gemm_.layout);
  const int pipeline_k_tiles_ = tiling_.stages * tiling_.stage_k_tiles;
  const X* row_ = row_of<X>(gemm_.x, split_.x_row);
  const std::byte* n_tile_ = nullptr;
};

/// Reduces in a fixed order: over up to `kMax` warps, and then over a packed pair's four lanes.
/// The warps' parts lie `stride` bytes apart from `first` on.
template <int kMax>
__device__ float2 reduce_splits(const std::byte* first, int stride, int warps) {
  float2 sum{};
#pragma unroll
  for (int warp = 0; warp < kMax; ++warp) {
    const auto* part = reinterpret_cast<const float2*>(first + warp * stride);
    const float2 term = warp < warps ? part[lane_index()] : float2{};
    sum = {sum.x + term.x, sum.y + term.y};
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    sum.x += __shfl_xor_sync(ptx::kFullMask, sum.x, distance);
    sum.y += __shfl_xor_sync(ptx::kFullMask, sum.y, distance);
  }
  return sum;
}

template <class Config>
__global__ void __launch_bounds__(GemvShape::kMaxWarps* kWarpSize,
                                  sizeof(typename Config::X) == 2 ? 2 : 1)
    gemv_kernel(const __grid_constant__ GemmParams gemm) {
  using X = typename Config::X;
  extern __shared__ __align__(128) std::byte gemv_stages[];
  __shared__ Pipeline::Barriers barriers[GemvShape::kMaxWarps];
  static_assert(sizeof(barriers) <= GemvShape::kStaticBytes);

  const Layout& layout = gemm.layout;
  const Tiling& tiling = gemm.tiling;
  const int lane = lane_index();
  const int part = uniform(threadIdx.y);
  const int slot = uniform(threadIdx.z);
  const int slot_warps = blockDim.y;
  const int warp = slot * slot_warps + part;
  const int warps = blockDim.z * slot_warps;
  const int warp_bytes = tiling.stages * tiling.stage_bytes;
  const Pipeline pipeline(gemv_stages + warp * warp_bytes, barriers[warp], tiling.stages,
                          tiling.stage_bytes);
  pipeline.init(lane, kProducerArrivals);
  __syncwarp();

  const bool sums_slots = gemm.epilogue == Epilogue::kScaleAndSum;
  const int token = blockIdx.y;
  const int pair = token * gemm.routing.top_k + (sums_slots ? slot : blockIdx.x);
  const int y_row = sums_slots ? token : pair;
  const KSplit split{.pair = pair,
                     .x_row = gemm.x.pairs_per_row == 1 ? pair : token,
                     .matrix = sums_slots ? 0 : slot,
                     .n_tile = static_cast<int>(blockIdx.z),
                     .first_k_tile = part * tiling.warp_k_tiles,
                     .end_k_tile = min((part + 1) * tiling.warp_k_tiles, layout.k_tiles)};
  const int row = split.n_tile * kTileN + lane / 4 * 2;
  const bool ends_in_norm = kDefersNorms<X> && gemm.norms.output;
  ResidualPair residual;
  const float2 sums = GemvWarp<Config>(gemm, split, pipeline).multiply([&] {
    if (ends_in_norm && warp == 0) residual.load(gemm.norms.output, token, row);
  });
  // The parts take the stages' place, since a few more kilobytes would keep down's blocks from
  // fitting beside those of gate and up.
  __syncwarp();
  ptx::shared<float2>(pipeline.stage(0).data)[lane] = sums;
  __syncthreads();
  if (warp != 0) return;

  const bool writes = lane % 4 == 0;
  if (gemm.epilogue == Epilogue::kActivate) {
    const float2 values =
        activate(gemm.activation,
                 reduce_splits<GemvShape::kMaxWarps / 2>(gemv_stages, warp_bytes, slot_warps),
                 reduce_splits<GemvShape::kMaxWarps / 2>(gemv_stages + slot_warps * warp_bytes,
                                                         warp_bytes, slot_warps));
    store_intermediate<X, 4>(gemm.intermediate, layout.padded_n(), writes ? y_row : -1, row,
                             values);
    return;
  }
  const float2 values = reduce_splits<GemvShape::kMaxWarps>(gemv_stages, warp_bytes, warps);
  if (gemm.epilogue == Epilogue::kSquareRelu) {
    return store_intermediate<X, 4>(gemm.intermediate, layout.padded_n(), writes ? y_row : -1, row,
                                    squared_relu(values));
  }
  if (gemm.shares_input) ptx::pdl_wait();
  if (ends_in_norm) return residual.add<X, 4>(gemm.norms.output, token, row, values, writes);
  if (!writes) return;
  if (gemm.epilogue == Epilogue::kStoreFloat32 || gemm.epilogue == Epilogue::kScaleFloat32) {
    *reinterpret_cast<float2*>(gemm.floats + y_row * layout.padded_n() + row) = values;
  } else {
    store<X>(gemm.y, layout.n, y_row, row, values);
  }
}

}  // namespace switchglu::cuda
