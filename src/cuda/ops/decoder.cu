// A model's small operators: the embedding, the penalties and sampling.

#include <cooperative_groups.h>

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "ops/log_probs.h"
#include "ops/norm.h"
#include "ops/penalties.h"
#include "ops/sample.h"

namespace switchglu::cuda {

namespace {

template <class Codec>
struct EmbedVector {
  Embedding op;

  __device__ void operator()(int index) const { op.write<Codec>(index); }
};

/// A block owns one row of logits.
template <class Op>
__global__ void __launch_bounds__(CooperativeBlock::kSize)
    logits_kernel(const __grid_constant__ Op op) {
  ptx::pdl_wait_and_trigger();
  op.template apply<CooperativeBlock>(blockIdx.x);
}

/// The blocks of a thread block cluster, as the `Parts` of a row of logits. One SM alone takes
/// about 100 us to draw from a large vocabulary.
struct ClusterParts {
  static constexpr int kBlocks = 8;

  __device__ static int index() { return blockIdx.x; }
  __device__ static int count() { return kBlocks; }
  /// This is an all-reduce through distributed shared memory.
  template <class T>
  __device__ static T max(T value) {
#if SWITCHGLU_HOPPER
    __shared__ T values[CooperativeBlock::kSize];
    const auto cluster = cooperative_groups::this_cluster();
    values[threadIdx.x] = value;
    cluster.sync();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      value = std::max(value, cluster.map_shared_rank(values, block)[threadIdx.x]);
    cluster.sync();
#else
    __trap();
#endif
    return value;
  }
};

/// The blocks along x share a row.
template <class Parts>
__global__ void __launch_bounds__(CooperativeBlock::kSize)
    sample_kernel(const __grid_constant__ Sample op) {
  __shared__ SampleScratch scratch;
  RowSampler<CooperativeBlock, Parts> sampler(op, blockIdx.y, scratch);
  ptx::pdl_wait_and_trigger();
  const int token = sampler.run();
  if (blockIdx.x == 0 && threadIdx.x == 0) op.tokens[blockIdx.y] = token;
}

}  // namespace

void launch(const Embedding& op, const OpContext& context, const Gpu& gpu) {
  visit_codec(op.table.format, [&]<class Codec>(Codec) {
    launch_for_each({gpu, context.stream}, op.tokens * op.row_vectors(), EmbedVector<Codec>{op});
  });
}

void launch(const LogProbs& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(logits_kernel<LogProbs>, {{op.count}, {CooperativeBlock::kSize}},
                                op);
}

void launch(const Penalties& op, const OpContext& context, const Gpu& gpu) {
  Launcher{gpu, context.stream}(logits_kernel<Penalties>, {{op.count}, {CooperativeBlock::kSize}},
                                op);
}

void launch(const Sample& op, const OpContext& context, const Gpu& gpu) {
  const bool has_idle_sms = 2 * op.count * ClusterParts::kBlocks <= gpu.sm_count;
  const int parts = gpu.has_wgmma && has_idle_sms ? ClusterParts::kBlocks : 1;
  Launcher{gpu, context.stream}(
      parts > 1 ? sample_kernel<ClusterParts> : sample_kernel<WholeRow>,
      {.blocks = {parts, op.count}, .threads = {CooperativeBlock::kSize}, .cluster_blocks = parts},
      op);
}

void prepare_decoder(const Gpu& gpu) {
  prepare(logits_kernel<LogProbs>, gpu);
  prepare(logits_kernel<Penalties>, gpu);
  prepare(sample_kernel<WholeRow>, gpu);
  prepare(sample_kernel<ClusterParts>, gpu);
}

}  // namespace switchglu::cuda
