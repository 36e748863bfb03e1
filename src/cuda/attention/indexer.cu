// The indexer's scores on `mma.sync`, and its selection.
//
// A warp scores 16 groups for a few successive tokens at once, with one accumulator for each head:
//
//                  tokens ->
//     groups  | key . query |   for each head; then the sum of their relu
//
// A dot product does not care for the order of its columns, so both operands come straight from
// global memory, four neighbouring columns to a lane.

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "ops/indexer.h"

namespace switchglu::cuda {

namespace {

constexpr int kScoreWarps = 4;
constexpr int kWarpGroups = 16;
constexpr int kHeadsAtOnce = 4;
/// A prompt has tokens enough to fill the GPU with small blocks.
using SmallBlock = CooperativeThreads<256>;

/// One round of a step's tokens.
struct IndexerParams {
  SelectKeys op;
  int first_token;
  int end_token;
  int block_tokens;  ///< at most an MMA's
  float* scores;

  __device__ float* scores_of(int token) const {
    return scores + std::int64_t{token - first_token} * op.max_groups;
  }
};

template <class X>
struct alignas(4 * sizeof(X)) FourColumns {
  Packed2<X> pairs[2];
};

/// Scores the 16 groups from `first_group` on, of `groups`, for `count` tokens of one segment.
template <class X>
__device__ void score_tile(const IndexerParams& params, int first_token, int count, int first_group,
                           int groups) {
  const Index& index = params.op.index;
  const Segment& segment = index.segments.at(first_token);
  const int lane = lane_index();
  const auto load = [&](const X* row, int column) {
    return reinterpret_cast<const FourColumns<X>*>(row + column)[lane % 4];
  };
  // The last group, token and head stand in for any past them.
  const X* low_key = index.key<X>(segment, min(first_group + lane / 4, groups - 1));
  const X* high_key = index.key<X>(segment, min(first_group + lane / 4 + 8, groups - 1));
  const int token = first_token + min(lane / 4, count - 1);
  if (count == 1) {  // A decoding token's keys come from DRAM, and no other token shares them.
    constexpr int kLineColumns = 128 / sizeof(X);
    for (int column = lane % 4 * kLineColumns; column < index.shape.head_dim;
         column += 4 * kLineColumns) {
      for (const X* key : {low_key, high_key}) ptx::prefetch_line(key + column);
    }
  }
  ptx::pdl_wait();

  float scores[4] = {};
  for (int first_head = 0; first_head < index.shape.heads; first_head += kHeadsAtOnce) {
    float dots[kHeadsAtOnce][4] = {};
#pragma unroll 8
    for (int column = 0; column < index.shape.head_dim; column += 16) {
      const FourColumns<X> low = load(low_key, column);
      const FourColumns<X> high = load(high_key, column);
      const Packed2<X> keys[4] = {low.pairs[0], high.pairs[0], low.pairs[1], high.pairs[1]};
#pragma unroll
      for (int i = 0; i < kHeadsAtOnce; ++i) {
        const int head = min(first_head + i, index.shape.heads - 1);
        mma(dots[i], keys, load(index.query<X>(token, head), column).pairs);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kHeadsAtOnce; ++i) {
      const float dot = dots[i / 4][i % 4];
      if (first_head + i / 4 < index.shape.heads) scores[i % 4] += dot < 0 ? 0 : dot;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = first_group + lane / 4 + i / 2 * 8;
    const int own = lane % 4 * 2 + i % 2;
    if (group < groups && own < count) params.scores_of(first_token + own)[group] = scores[i];
  }
}

/// The grid cannot depend on the positions, which a CUDA graph does not know, so its warps stride
/// over the groups.
template <class X>
__global__ void __launch_bounds__(kScoreWarps* kWarpSize)
    score_kernel(const __grid_constant__ IndexerParams params) {
  ptx::pdl_trigger();
  int token = params.first_token + blockIdx.y * params.block_tokens;
  const int end = min(token + params.block_tokens, params.end_token);
  while (token < end) {
    const Segment& segment = params.op.index.segments.at(token);
    const int count = min(segment.first + segment.count, end) - token;
    const int groups = params.op.scored_groups(token + count - 1);
    for (int first = (blockIdx.x * kScoreWarps + warp_index()) * kWarpGroups; first < groups;
         first += gridDim.x * kScoreWarps * kWarpGroups) {
      score_tile<X>(params, token, count, first, groups);
    }
    token += count;
  }
  ptx::pdl_wait();  // It may have had nothing to score.
}

/// A block owns a token.
template <class Block>
__global__ void __launch_bounds__(Block::kSize)
    select_kernel(const __grid_constant__ IndexerParams params) {
  __shared__ RadixBins bins;
  ptx::pdl_trigger();
  ptx::pdl_wait();
  const int token = params.first_token + blockIdx.x;
  params.op.select<Block>(token, params.scores_of(token), bins);
}

KernelFn<IndexerParams> score_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return score_kernel<X>; });
}

}  // namespace

std::size_t workspace_of(const SelectKeys& op, const Gpu& /*gpu*/) { return op.workspace_bytes(); }

void launch(const SelectKeys& op, const OpContext& context, const Gpu& gpu) {
  constexpr int kWantedBlocks = 8;  // on each SM
  const Launcher launcher{gpu, context.stream};
  const Segments& segments = op.index.segments;
  const int block_tokens = segments.decode_tokens == segments.tokens ? 1 : kMmaTokens;
  for (int first = 0; first < segments.tokens; first += op.round_tokens()) {
    const int count = std::min(segments.tokens - first, op.round_tokens());
    const IndexerParams params{op, first, first + count, block_tokens,
                               static_cast<float*>(context.workspace)};
    const int token_blocks = ceil_div(count, block_tokens);
    const int group_blocks = std::min(ceil_div(op.max_groups, kScoreWarps * kWarpGroups),
                                      ceil_div(kWantedBlocks * gpu.sm_count, token_blocks));
    if (op.max_groups > op.index.shape.budget)
      launcher(score_kernel_for(op.dtype),
               {{group_blocks, token_blocks}, {kScoreWarps * kWarpSize}}, params);
    if (count > gpu.sm_count) {
      launcher(select_kernel<SmallBlock>, {{count}, {SmallBlock::kSize}}, params);
    } else {
      launcher(select_kernel<CooperativeBlock>, {{count}, {CooperativeBlock::kSize}}, params);
    }
  }
}

void prepare_indexer(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) prepare(score_kernel_for(dtype), gpu);
  prepare(select_kernel<SmallBlock>, gpu);
  prepare(select_kernel<CooperativeBlock>, gpu);
}

}  // namespace switchglu::cuda
