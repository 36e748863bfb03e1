// The persistent kernel of a `GemvChain`: a megakernel from one mixer's core to the next one's.
//
// Each SM has one block, which goes through all the GEMVs and owns some N-tiles of each result. Its
// warps are specialized:
//
//   producer     loads | output | router |             | gate, up | down | input |
//   consumers       multiply   | output : router :        | gate, up  : down : input |
//   epilogue              add, and write |      |  top-k |           |      |       |
//
// The producer streams the weights through one multistage pipeline, and runs ahead as far as it
// can. So a GEMV has its weights before its input exists, except that gate and up wait for the
// routing. At each `:` the blocks hand a vector to each other, as exchange.cuh describes. All sums
// are added in a fixed order.

#include <span>

#include "cuda/chain/consumer.cuh"
#include "cuda/chain/epilogue.cuh"
#include "cuda/chain/producer.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {
namespace chain {
namespace {

/// It takes half of an SM's registers, and leaves the rest to a block of the mixer.
/// Hyper-connections have a kernel of their own, since their code slows a chain that jumps over it.
template <bool kHasStreams>
__global__ void __launch_bounds__(Shape::kThreads, 2)
    chain_kernel(const __grid_constant__ ChainParams chain) {
  const int warp = warp_index();
  if (warp < chain.gemv_count) plan_gemv(chain, warp);
  if (threadIdx.x < Shape::kConsumerWarps) storage.consumers[threadIdx.x] = {};
  if (threadIdx.x == Shape::kConsumerThreads) {
    storage.one = storage.input_scales[0] = 1;
    storage.ids[kMaxTopK] = 0;
    storage.top_k = chain.top_k;
  }
  if (threadIdx.x == Shape::kConsumerThreads + kWarpSize) {
    storage.has_input.init(Shape::kConsumerThreads + Shape::kEpilogueThreads);
    storage.has_sums.init(Shape::kConsumerThreads + Shape::kEpilogueThreads);
    storage.has_logits.init(Shape::kEpilogueThreads - kWarpSize);
    storage.has_ids.init(kWarpSize);
  }
  // The last threads each take a stage.
  if (threadIdx.x >= Shape::kThreads - Shape::kStages) stage_of(threadIdx.x).init();
  __syncthreads();
  if (warp < Shape::kConsumerWarps) {
    consume(chain);
  } else if (warp < Shape::kConsumerWarps + Shape::kEpilogueWarps) {
    finish_gemvs<kHasStreams>(chain);
  } else {
    Producer(chain).run();
  }
}

}  // namespace
}  // namespace chain

void launch(const GemvChain& op, const OpContext& context, const Gpu& gpu) {
  auto [params, grid] = tile_chain(op, context, gpu).value();
  for (ChainGemv& gemv : std::span(params.gemvs, params.gemv_count))
    gemv.config = chain::config_index(gemv.format);
  const Launcher launcher{gpu, context.stream};
  if (op.number == 0)
    launch_for_each(launcher, params.buffer_chunks, chain::MarkPending{op.exchange});
  launcher.cooperative(
      params.injections != nullptr ? chain::chain_kernel<true> : chain::chain_kernel<false>, grid,
      params);
}

void prepare_chain(const Gpu& gpu) {
  prepare(chain::chain_kernel<false>, gpu);
  prepare(chain::chain_kernel<true>, gpu);
  prepare(for_each_kernel<chain::MarkPending>, gpu);
}

}  // namespace switchglu::cuda
