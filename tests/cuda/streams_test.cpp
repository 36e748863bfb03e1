// Calls on CUDA streams and in graphs.

#include <cuda_runtime_api.h>

#include <memory>

#include "bench/machine.h"
#include "cuda/runtime.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::random_batch;
using bench::StagedCall;

using Streams = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(, Streams,
                         testing::Values(Target{.device = Device::cuda(), .path = Path::kFused},
                                         Target{.device = Device::cuda(),
                                                .path = Path::kGatherQmm}),
                         testing::PrintToStringParamName());

std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> make_stream() {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

TEST_P(Streams, AGraphSurvivesALargeCallAndFollowsTheRouting) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 16, 200}) {
    Batch batch = random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    StagedCall call(layer.packed, batch, GetParam().options());
    expect_on_target(call.plan);
    const bench::Timer replay = bench::machine_for(Device::cuda()).timer([&](void* stream) {
      call.run(layer.packed, stream);
    });
    run(layer.packed, random_batch(small_spec(), 4096, 2, DType::kBFloat16));
    batch.ids = bench::random_ids(tokens, 2, 8, 99);
    call.ids.write(batch.ids);
    call.workspace.poison();
    replay();
    EXPECT_TRUE(call.y.read() == run(layer.packed, batch));
    expect_right(layer, batch);
  }
}

TEST_P(Streams, TwoStreamsShareALayerThatFillsTheGpu) {
  const GluSpec spec = small_spec(16, 2048, 768);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  const auto first_stream = make_stream();
  const auto second_stream = make_stream();
  for (const int tokens : {1, 16, 100}) {
    const Batch first = random_batch(spec, std::min(tokens, 50), 8, DType::kBFloat16, 1);
    const Batch second = random_batch(spec, tokens, 8, DType::kBFloat16, 2);
    const StagedCall first_call(layer.packed, first, GetParam().options());
    const StagedCall second_call(layer.packed, second, GetParam().options());
    for (int repeat = 0; repeat < 50; ++repeat) {
      first_call.run(layer.packed, first_stream.get());
      second_call.run(layer.packed, second_stream.get());
    }
    EXPECT_TRUE(first_call.y.read() == run(layer.packed, first));
    EXPECT_TRUE(second_call.y.read() == run(layer.packed, second));
  }
}

// Kernels start before their predecessors end, so each must wait before it reads what they write.
TEST_P(Streams, EachCallSeesTheResultOfTheOneBefore) {
  GluSpec spec = small_spec(16, 1024, 512);
  spec.down.has_bias = true;  // so that the values do not fade away
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 8, 100}) {
    Batch batch = random_batch(spec, tokens, 4, DType::kBFloat16);
    const StagedCall call(layer.packed, batch, GetParam().options());
    const auto step = [&](const bench::Array& from, const bench::Array& to, void* stream) {
      layer.packed.forward(
          from.view(), call.ids.view(), call.scores.value().view(), to.mutable_view(),
          {call.workspace.mutable_view().data, call.plan.workspace_bytes, stream}, call.options);
    };
    bench::machine_for(Device::cuda()).timer([&](void* stream) {
      step(call.x, call.y, stream);
      step(call.y, call.x, stream);
    })();  // which replays twice
    for (int repeat = 0; repeat < 4; ++repeat) {
      const std::vector<double> y = run(layer.packed, batch);
      batch.x.assign(y.begin(), y.end());
    }
    EXPECT_TRUE(call.x.read() == std::vector<double>(batch.x.begin(), batch.x.end())) << tokens;
  }
}

TEST_P(Streams, RunningOutOfMemoryLeavesTheProcessWorking) {
  EXPECT_THROW(allocate(Device::cuda(), std::size_t{1} << 44), std::bad_alloc);
  const SyntheticGlu synthetic(small_spec());
  expect_right(load(synthetic), random_batch(small_spec(), 2, 2, DType::kFloat16));
}

}  // namespace
}  // namespace switchglu::test
