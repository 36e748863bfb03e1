// The guards of the fused path, the environment variables, and the size of the workspace.

#include <gmock/gmock.h>

#include "nn/planner.h"
#include "tests/support/target.h"
#include "tests/support/variable.h"

namespace switchglu::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// Calls that take their options from the environment, on each device.
class Planning : public OnEveryTarget {
 protected:
  /// The path that a call really takes, by its trace, with its result checked.
  static std::string traced_call(const Layer& layer) {
    const Variable trace("SWITCHGLU_TRACE", "1");
    const Batch batch = bench::random_batch(layer.stored.spec(0), 1, 2, DType::kFloat32);
    const bench::StagedCall call(layer.packed, batch, Options::from_environment());
    testing::internal::CaptureStderr();
    call.run(layer.packed);
    std::string line = testing::internal::GetCapturedStderr();
    expect_close(call.y.read(), bench::expected_token(layer.stored, batch, 0), batch.dtype);
    return line;
  }
};

INSTANTIATE_TEST_SUITE_P(, Planning, testing::Values(Target{Device::cpu()}, Target{Device::cuda()}),
                         testing::PrintToStringParamName());

TEST_P(Planning, FusionCanBeSwitchedOff) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  EXPECT_THAT(traced_call(layer), HasSubstr("path=fused tokens=1"));
  const Variable off("SWITCHGLU_FUSED", "0");
  EXPECT_THAT(traced_call(layer), HasSubstr("path=gather_qmm tokens=1"));
  EXPECT_THAT(layer.packed.plan(1, 2).reason, HasSubstr("SWITCHGLU_FUSED=0"));
}

TEST_P(Planning, AWideExpertDeclinesUnderTheBoundAndANarrowOneFuses) {
  const SyntheticGlu wide_weights(small_spec(2, 64, 8256));
  const SyntheticGlu narrow_weights(small_spec(2, 64, 64));
  const Layer wide = load(wide_weights);
  const Layer narrow = load(narrow_weights);
  EXPECT_THAT(traced_call(wide), HasSubstr("path=fused"));
  {
    const Variable bound("SWITCHGLU_FUSED_MAX_DFF", "8192");
    EXPECT_THAT(traced_call(wide), HasSubstr("path=gather_qmm"));
    EXPECT_THAT(wide.packed.plan(1, 2).reason,
                HasSubstr("8256 is above SWITCHGLU_FUSED_MAX_DFF=8192"));
    EXPECT_THAT(traced_call(narrow), HasSubstr("path=fused"));
  }
  EXPECT_EQ(wide.packed.plan(1, 2, DType::kFloat32, {.fused_max_dff = 8256}).path, Path::kFused);
}

TEST_P(Planning, GateAndUpOfDifferentFormatsDecline) {
  GluSpec spec = small_spec();
  spec.up.format = make_format("affine", 6, 32, DType::kFloat16);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  EXPECT_THAT(traced_call(layer), HasSubstr("path=gather_qmm"));
  EXPECT_THAT(layer.packed.plan(1, 2).reason, HasSubstr("up (affine 6-bit, group 32"));
}

TEST_P(Planning, TheLargestCallsWorkspaceServesEveryOther) {
  const SyntheticGlu synthetic(small_spec(16, 2048, 768));
  const SwitchGLU layer = load(synthetic).packed;
  for (const bool fused : {true, false}) {
    std::size_t before = 0;
    for (std::int64_t tokens = 0; tokens < std::int64_t{1} << 40; tokens += 1 + tokens / 16) {
      const auto bytes = [&](DType dtype) {
        return layer.plan(tokens, 8, dtype, {.fused = fused}).workspace_bytes;
      };
      ASSERT_GE(bytes(DType::kFloat32), before) << tokens;
      before = bytes(DType::kFloat32);
      ASSERT_LE(std::max(bytes(DType::kFloat16), bytes(DType::kBFloat16)), before) << tokens;
    }
    EXPECT_LT(before, 256'000'000);
  }
  EXPECT_THAT(layer.plan(100'000, 8).reason, HasSubstr("chunks of"));
}

TEST_P(Planning, AnExpertMapCountsOnlyThisRanksPairsAndNeedsNoMoreWorkspace) {
  const auto plan = [](std::int64_t experts, std::int64_t tokens, int mapped_experts) {
    return nn::plan_call(small_spec(experts, 2048, 768),
                         {tokens, 8, DType::kBFloat16, mapped_experts}, GetParam().device,
                         {.options = GetParam().options(), .quantizes_activations = true});
  };
  for (std::int64_t tokens = 1; tokens < 100'000; tokens += 1 + tokens / 8)
    ASSERT_EQ(plan(16, tokens, 128).workspace_bytes, plan(16, tokens, 0).workspace_bytes) << tokens;
  if (GetParam().device == Device::cpu()) return;
  EXPECT_NE(plan(16, 100, 0).kernel_name, plan(128, 100, 0).kernel_name);
  for (const int tokens : {1, 100, 500, 4000})
    EXPECT_EQ(plan(16, tokens, 128).kernel_name, plan(128, tokens, 0).kernel_name) << tokens;
}

TEST_P(Planning, OnlyAVeryLargeLayerHasALargerWorkspace) {
  const auto bytes = [](const GluSpec& spec) {
    return nn::plan_call(spec, {.tokens = 1'000'000, .top_k = 8}, GetParam().device,
                         {.options = GetParam().options()})
        .workspace_bytes;
  };
  EXPECT_EQ(bytes(small_spec(8, 7168, 8192)), std::size_t{240} << 20);
  const GluSpec large = small_spec(64, 7168, 8192);
  EXPECT_EQ(bytes(large), large.experts() * large.expert_bytes() / 8);
  EXPECT_EQ(bytes(small_spec(256, 7168, 8192)), std::size_t{1} << 30);
}

TEST_P(Planning, RequestsPastTheLimitsAreRefused) {
  const SyntheticGlu synthetic(small_spec());
  const SwitchGLU layer = load(synthetic).packed;
  const auto refusal = [](const char* text) {
    return ThrowsMessage<InvalidInput>(HasSubstr(text));
  };
  EXPECT_EQ(layer.plan(0, kMaxTopK, DType::kFloat16).path, Path::kFused);
  EXPECT_THAT([&] { return layer.plan(-1, 2); }, refusal("tokens is -1"));
  EXPECT_THAT([&] { return layer.plan(1, 0); }, refusal("top_k is 0"));
  EXPECT_THAT([&] { return layer.plan(1, kMaxTopK + 1); }, refusal("top_k is 33"));
  EXPECT_THAT([&] { return layer.plan(1, 2, DType::kInt32); }, refusal("x is int32"));
}

TEST(Environment, CapsTheInstructionSet) {
  const SyntheticGlu synthetic(small_spec());
  const auto layer = SwitchGLU::from_weights(synthetic.weights(), SyntheticGlu::kPrefix);
  const Variable cap("SWITCHGLU_ISA", "portable");
  EXPECT_THAT(layer.plan(1, 2).kernel, testing::EndsWith("portable"));
}

TEST(Environment, AnUnreadableValueIsRefusedAndAnEmptyOneIsUnset) {
  for (const char* name :
       {"SWITCHGLU_FUSED", "SWITCHGLU_FUSED_MAX_DFF", "SWITCHGLU_ISA", "SWITCHGLU_TRACE"}) {
    for (const char* value : {"maybe", "-1", "1x"}) {
      const Variable variable(name, value);
      EXPECT_THAT(Options::from_environment, ThrowsMessage<InvalidInput>(HasSubstr(name)));
    }
    const Variable empty(name, "");
    EXPECT_TRUE(Options::from_environment().fused);
  }
}

}  // namespace
}  // namespace switchglu::test
