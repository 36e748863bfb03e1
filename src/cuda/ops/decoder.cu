// A model's small operators: the embedding, the penalties and sampling.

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

/// A block owns one row of logits, here and in `sample_kernel`.
template <class Op>
__global__ void __launch_bounds__(CooperativeBlock::kSize)
    logits_kernel(const __grid_constant__ Op op) {
  ptx::pdl_wait_and_trigger();
  op.template apply<CooperativeBlock>(blockIdx.x);
}

__global__ void __launch_bounds__(CooperativeBlock::kSize)
    sample_kernel(const __grid_constant__ Sample op) {
  __shared__ SampleScratch scratch;
  RowSampler<CooperativeBlock> sampler(op, blockIdx.x, scratch);
  ptx::pdl_wait_and_trigger();
  const int token = sampler.run();
  if (threadIdx.x == 0) op.tokens[blockIdx.x] = token;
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
  Launcher{gpu, context.stream}(sample_kernel, {{op.count}, {CooperativeBlock::kSize}}, op);
}

void prepare_decoder(const Gpu& gpu) {
  prepare(logits_kernel<LogProbs>, gpu);
  prepare(logits_kernel<Penalties>, gpu);
  prepare(sample_kernel, gpu);
}

}  // namespace switchglu::cuda
