// `act_bits=8`: where it applies, and how far it strays from float64.

#include <cmath>

#include "testing/reference.h"
#include "tests/support/rescaled_glu.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::random_batch;

class ActBits : public OnEveryTarget {
 protected:
  static constexpr int kManyTokens = 301;

  static Layer load_8_bits(const SyntheticGlu& synthetic) {
    LoadOptions options = synthetic.options();
    options.act_bits = 8;
    return load(synthetic.weights(), options);
  }

  static bool quantizes(const Layer& layer, int tokens, DType dtype = DType::kFloat16) {
    const Plan plan = layer.packed.plan(tokens, 2, dtype, GetParam().options());
    return plan.reason.find("act_bits=8 quantizes") != std::string::npos;
  }

  static bool is_gpu() { return GetParam().device.kind == Device::Kind::kCuda; }

  void SetUp() override {
    OnEveryTarget::SetUp();
    if (IsSkipped() || HasFailure()) return;
    // The prefill kernel is the sign of Hopper.
    const SyntheticGlu synthetic(small_spec(2));
    const Layer layer = load(synthetic);
    const Plan plan = layer.packed.plan(kManyTokens, 2, DType::kFloat16, GetParam().options());
    if (is_gpu() ? plan.kernel != "prefill" : GetParam().isa < Isa::kAvx2) GTEST_SKIP();
  }

  /// E4M3 has 4 significant bits, and int8 about 7 for normally distributed values.
  static void expect_near(const Layer& layer, const Batch& batch,
                          const bench::Staging& staging = {}) {
    const bench::StagedCall call(layer.packed, batch, GetParam().options(), staging);
    call.run(layer.packed);
    EXPECT_TRUE(call.y.guards_intact() && call.workspace.guards_intact());
    const std::vector<double> y = call.y.read();
    const std::vector<double> expected = bench::expected_result(layer.stored, batch);
    for (std::int64_t token = 0; token < batch.tokens; token += 3) {
      ASSERT_LE(reference::relative_error(bench::row_of(y, batch.tokens, token),
                                          bench::row_of(expected, batch.tokens, token)),
                is_gpu() ? 0.12 : 0.03)
          << "token " << token << " of " << batch.tokens << " in " << to_string(batch.dtype);
    }
  }
};

SWITCHGLU_ON_ALL_HARDWARE(ActBits);

TEST_P(ActBits, EveryFormatIsNearFloat64) {
  std::vector<Format> formats = all_formats();
  formats.push_back(make_format("affine", 4, 64, DType::kFloat16));
  formats.push_back(make_format("affine", 4, 32, DType::kBFloat16));
  for (const Format& format : formats) {
    SCOPED_TRACE(to_string(format));
    const std::int64_t unit = std::max(format.group_size, 16);
    const GluSpec spec =
        make_glu_spec(format, 3, (320 / unit | 1) * unit, (136 / unit | 1) * unit, true);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load_8_bits(synthetic);
    const bool has_one_type = format.offset_bytes() < 2 || format.offset_type == format.scale_type;
    const CodecInfo& codec = format.info();
    const bool is_k_quant = codec.mode.ends_with("_k");
    if (codec.names_scales
            ? is_k_quant && !is_gpu()
            : codec.bits == 4 && format.scale_type != DType::kFloat32 && has_one_type) {
      EXPECT_TRUE(quantizes(layer, kManyTokens));
    }
    if (!quantizes(layer, kManyTokens)) continue;
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      expect_near(layer, random_batch(spec, kManyTokens, 2, dtype));
    }
  }
}

TEST_P(ActBits, ItIsOffByDefaultAndForAFewTokensAndUnderBatchInvariance) {
  const SyntheticGlu synthetic(small_spec(2));
  EXPECT_TRUE(quantizes(load_8_bits(synthetic), kManyTokens));
  EXPECT_FALSE(quantizes(load_8_bits(synthetic), 1));
  EXPECT_FALSE(quantizes(load(synthetic), kManyTokens));
  EXPECT_FALSE(
      quantizes(load(synthetic.weights(), {.batch_invariant = true, .act_bits = 8}), kManyTokens));
  EXPECT_THAT([&] { return load(synthetic.weights(), {.act_bits = 4}); }, refusal("act_bits is 4"));
}

TEST_P(ActBits, PaddingRowsWithoutScoresAndMisalignedTokensWork) {
  const GluSpec spec = small_spec(3);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load_8_bits(synthetic);
  Batch batch = random_batch(spec, kManyTokens, 2, DType::kFloat16);
  for (std::size_t pair = 0; pair < batch.ids.size(); pair += 5) batch.ids[pair] = -1;
  expect_near(layer, batch, {.skew = 2});
  batch.scores.clear();
  expect_near(layer, batch);
}

TEST_P(ActBits, ExpertsWithoutAGateAreNearFloat64) {
  GluSpec spec = small_spec(2);
  spec.activation = {Activation::Kind::kRelu2};
  const SyntheticGlu synthetic(spec);
  const Layer layer = load_8_bits(synthetic);
  EXPECT_TRUE(quantizes(layer, kManyTokens));
  expect_near(layer, random_batch(spec, kManyTokens, 2, DType::kBFloat16));
}

TEST_P(ActBits, LongRowsAreNearFloat64AndLongerOnesAreNotQuantizedOnAGpu) {
  const auto spec_of = [](std::int64_t hidden) { return small_spec(2, hidden, 64); };
  const SyntheticGlu longest(spec_of(16384));
  const Layer layer = load_8_bits(longest);
  EXPECT_TRUE(quantizes(layer, 200));
  if (!is_gpu()) return;
  expect_near(layer, random_batch(spec_of(16384), 200, 2, DType::kBFloat16));
  EXPECT_FALSE(quantizes(load_8_bits(SyntheticGlu(spec_of(16384 + 64))), 200));
}

TEST_P(ActBits, ALargeScaleThatMeetsZerosLeavesItsRowAlone) {
  const GluSpec spec = small_spec(2, 256, 64, DType::kBFloat16);
  for (const int power : {6, 16}) {
    RescaledGlu glu(spec);
    glu.rescale("up_proj",
                [&](std::int64_t /*row*/, std::int64_t group) { return group == 0 ? power : 0; });
    const Layer layer = load(glu.weights(), {.act_bits = 8});
    EXPECT_EQ(quantizes(layer, kManyTokens), power == 6 || !is_gpu());
    Batch batch = random_batch(spec, kManyTokens, 2, DType::kBFloat16);
    for (std::size_t i = 0; i < batch.x.size(); ++i) {
      if (i % spec.hidden_size() < 64) batch.x[i] = 0;
    }
    expect_near(layer, batch);
  }
}

TEST_P(ActBits, EachTokenHasItsOwnScale) {
  const GluSpec spec = small_spec(2, 2112, 64);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load_8_bits(synthetic);
  Batch batch = random_batch(spec, kManyTokens, 2, DType::kBFloat16);
  for (std::size_t i = 0; i < batch.x.size(); ++i) {
    const auto token = static_cast<int>(i / 2112);
    batch.x[i] = token == 3 ? 0 : std::ldexp(batch.x[i], token % 41 - 30);
  }
  expect_near(layer, batch);
}

TEST_P(ActBits, BitsRepeatAndWhatIsNotFiniteStaysInItsToken) {
  const GluSpec spec = small_spec(3);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load_8_bits(synthetic);
  Batch batch = random_batch(spec, kManyTokens, 2, DType::kFloat16);
  const std::vector<double> clean = run(layer.packed, batch);
  EXPECT_EQ(run(layer.packed, batch), clean);

  batch.x[5] = NAN;
  batch.x[spec.hidden_size() + 7] = INFINITY;
  const std::vector<double> y = run(layer.packed, batch);
  const std::int64_t spoiled = 2 * spec.hidden_size();
  EXPECT_TRUE(
      std::none_of(y.begin(), y.begin() + spoiled, [](double v) { return std::isfinite(v); }));
  EXPECT_TRUE(std::equal(y.begin() + spoiled, y.end(), clean.begin() + spoiled));
}

TEST_P(ActBits, TheLargestCallsWorkspaceServesAll) {
  const SyntheticGlu synthetic(small_spec(4));
  const Layer layer = load_8_bits(synthetic);
  const auto bytes = [&](int tokens, DType dtype) {
    return layer.packed.plan(tokens, 2, dtype, GetParam().options()).workspace_bytes;
  };
  for (int tokens = 1; tokens < 600; ++tokens) {
    ASSERT_LE(bytes(tokens, DType::kFloat16), bytes(tokens + 1, DType::kFloat16)) << tokens;
    ASSERT_LE(bytes(tokens, DType::kFloat16), bytes(tokens, DType::kFloat32)) << tokens;
  }
}

}  // namespace
}  // namespace switchglu::test
