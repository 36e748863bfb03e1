// Which kernel the cost model chooses. The tests of the layer rely on reaching them all.

#include <cuda_runtime_api.h>

#include "cuda/operators.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

class Kernels : public OnEveryTarget {
 protected:
  static Plan plan(const GluSpec& spec, int tokens, int top_k, DType dtype = DType::kBFloat16,
                   bool batch_invariant = false) {
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic.weights(), {.batch_invariant = batch_invariant});
    expect_right(layer, bench::random_batch(spec, tokens, top_k, dtype));
    return layer.packed.plan(tokens, top_k, dtype, GetParam().options());
  }

  static std::string_view kernel_for_many() {
    int major = 0;
    EXPECT_EQ(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0), cudaSuccess);
    const bool has_wgmma = major == 9 && cuda::compiled_architecture() == 90 && GetParam().wgmma;
    return has_wgmma ? "prefill" : "prefill/mma";
  }
};

INSTANTIATE_TEST_SUITE_P(, Kernels,
                         testing::Values(Target{.device = Device::cuda(), .path = Path::kFused},
                                         Target{.device = Device::cuda(), .path = Path::kGatherQmm},
                                         Target{.device = Device::cuda(), .wgmma = false}),
                         testing::PrintToStringParamName());

TEST_P(Kernels, TheKernelFollowsTheTokensForEachExpert) {
  const GluSpec spec = small_spec(32, 128, 64);
  EXPECT_EQ(plan(spec, 1, 2).kernel, "latency");
  EXPECT_EQ(plan(spec, 8, 2).kernel, "latency");
  EXPECT_EQ(plan(spec, 9, 2).kernel, "stream");
  EXPECT_EQ(plan(spec, 2, 8).kernel, "latency");
  EXPECT_EQ(plan(spec, 3, 8).kernel, "stream");
  EXPECT_EQ(plan(spec, 32, 8).kernel, "stream");
  EXPECT_EQ(plan(spec, 33, 8).kernel, kernel_for_many() == "prefill" ? "prefill" : "stream");
  EXPECT_EQ(plan(spec, 65, 8).kernel, kernel_for_many());
}

TEST_P(Kernels, TheStreamKernelTakesWhatTheOthersCannot) {
  const GluSpec spec = small_spec(3, 128, 64);
  EXPECT_EQ(plan(spec, 1, 16).kernel, "latency");
  EXPECT_EQ(plan(spec, 1, 17).kernel, "stream");
  EXPECT_EQ(plan(spec, 1, 2, DType::kBFloat16, true).kernel, "stream");

  EXPECT_EQ(plan(spec, 40, 2).kernel, kernel_for_many());
  EXPECT_EQ(plan(spec, 40, 2, DType::kBFloat16, true).kernel, "stream");
  EXPECT_EQ(plan(spec, 40, 2, DType::kFloat32).kernel, "stream");
  EXPECT_EQ(plan(spec, 40, 2, DType::kFloat16).kernel, kernel_for_many());
}

}  // namespace
}  // namespace switchglu::test
