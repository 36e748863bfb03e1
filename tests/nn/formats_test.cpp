// Every format, activation and width against float64.

#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::random_batch;

SWITCHGLU_ON_EVERY_TARGET(Formats);

TEST_P(Formats, EveryFormatInEveryType) {
  for (const Format& format : all_formats()) {
    SCOPED_TRACE(to_string(format));
    // An odd number of groups, so that the last tile of every kernel is partial.
    const std::int64_t unit = std::max(format.group_size, 1);
    const GluSpec spec = make_glu_spec(format, 3, (320 / unit | 1) * unit, (72 / unit | 1) * unit);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    ASSERT_EQ(layer.stored.spec(0).gate.format, format);
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 7, 35}) expect_right(layer, random_batch(spec, tokens, 2, dtype));
    }
  }
}

TEST_P(Formats, EveryFormatWithoutAGate) {
  for (const Format& format : all_formats()) {
    SCOPED_TRACE(to_string(format));
    const GluSpec spec = make_glu_spec(format, 3, 384, 128, false, {Activation::Kind::kRelu2});
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 7, 35}) expect_right(layer, random_batch(spec, tokens, 2, dtype));
    }
  }
}

TEST_P(Formats, AffineWithScalesOfTheActivationsType) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const int bits : {2, 3, 4, 5, 6, 8}) {
      for (const int group_size : {32, 64, 128}) {
        const Format format = make_format("affine", bits, group_size, dtype);
        SCOPED_TRACE(to_string(format));
        const GluSpec spec = make_glu_spec(format, 1, 384, 128);
        const SyntheticGlu synthetic(spec);
        const Layer layer = load(synthetic);
        for (const int tokens : {1, 9, 33})
          expect_right(layer, random_batch(spec, tokens, 1, dtype));
      }
    }
  }
}

TEST_P(Formats, ZeroPointsWithEitherTypeOfScales) {
  for (const int group_size : {32, 64, 128}) {
    for (const auto& [scales, is_symmetric] : {std::pair{DType::kFloat16, false},
                                               {DType::kFloat16, true},
                                               {DType::kBFloat16, false},
                                               {DType::kBFloat16, true}}) {
      const Format format =
          with_zero_points(make_format("affine", 4, group_size, scales), is_symmetric)
              .value_or(Format{});
      SCOPED_TRACE(to_string(format));
      const GluSpec spec = make_glu_spec(format, 1, 384, 128);
      const SyntheticGlu synthetic(spec);
      const Layer layer = load(synthetic);
      ASSERT_EQ(layer.stored.spec(0).down.format, format);
      for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
        for (const int tokens : {1, 9, 33})
          expect_right(layer, random_batch(spec, tokens, 1, dtype));
      }
    }
  }
}

TEST_P(Formats, DownMayDifferFromGateAndUp) {
  GluSpec spec = small_spec();
  for (const auto* mode : {"mxfp8", "nvfp4", "none"}) {
    spec.down.format = make_format(mode, 0, 0, DType::kFloat16);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    for (const int tokens : {1, 9, 50}) {
      expect_right(layer, random_batch(spec, tokens, 3, DType::kBFloat16));
    }
  }
}

TEST_P(Formats, EveryActivationWithLearnedBiases) {
  using Kind = Activation::Kind;
  for (const Activation activation :
       {Activation{Kind::kSwiGLU}, Activation{Kind::kGeGLU}, Activation{Kind::kRelu2},
        Activation{Kind::kClippedSwiGLU, 1.3F, 0.75F},
        Activation{.kind = Kind::kClampedSwiGLU, .limit = 0.75F}}) {
    SCOPED_TRACE(to_string(activation.kind));
    GluSpec spec = small_spec();
    spec.activation = activation;
    spec.gate.has_bias = spec.up.has_bias = spec.down.has_bias = true;
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 12, 40}) {
        Batch batch = random_batch(spec, tokens, 4, dtype);
        expect_right(layer, batch);
        batch.scores.clear();
        expect_right(layer, batch);
      }
    }
  }
}

TEST_P(Formats, AwkwardWidths) {
  for (const std::int64_t width : {96, 352, 704, 1408, 1856, 2880}) {
    for (const GluSpec& spec :
         {small_spec(2, width, 64, DType::kFloat16), small_spec(2, 64, width, DType::kFloat16)}) {
      SCOPED_TRACE(testing::Message() << spec.hidden_size() << " x " << spec.intermediate_size());
      const SyntheticGlu synthetic(spec);
      const Layer layer = load(synthetic);
      for (const int tokens : {1, 7, 18}) {
        expect_right(layer, random_batch(spec, tokens, 2, DType::kFloat16));
      }
    }
  }
}

TEST_P(Formats, WideExperts) {
  const GluSpec spec = small_spec(2, 64, 8256);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 3}) expect_right(layer, random_batch(spec, tokens, 2, dtype));
  }
}

TEST_P(Formats, OneBFloat16TokenOfQwenShapeIsWithinTheTighterBound) {
  const GluSpec spec = small_spec(8, 2048, 768);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  const Batch batch = random_batch(spec, 1, 8, DType::kBFloat16);
  expect_close(run(layer.packed, batch), bench::expected_token(layer.stored, batch, 0),
               DType::kFloat16);  // whose bound is 3e-3
}

TEST_P(Formats, Nvfp4GlobalScalesBelongToOneExpertAndProjection) {
  const GluSpec spec = make_glu_spec(make_format("nvfp4", 0, 0, DType::kFloat32), 2, 2048, 48);
  const SyntheticGlu synthetic(spec);
  constexpr float kOne = 448 * 6;  // MLX's global scale for a multiplier of one
  const float scales[3][2] = {{kOne, 3 * kOne}, {2 * kOne, kOne / 2}, {kOne / 4, 5 * kOne}};
  Weights weights = synthetic.weights();
  weights["switch_mlp.gate_proj.global_scale"] = {scales[0], DType::kFloat32, {2}};
  weights["switch_mlp.up_proj.global_scale"] = {scales[1], DType::kFloat32, {2}};
  weights["switch_mlp.down_proj.global_scale"] = {scales[2], DType::kFloat32, {2}};
  const Layer layer = load(weights, {});
  ASSERT_FLOAT_EQ(layer.stored.banks[0].gate.read(0).global_scale, 1);
  ASSERT_FLOAT_EQ(layer.stored.banks[0].up.read(0).global_scale, 2);
  ASSERT_LT(read_float(layer.stored.banks[0].gate.read(0).scales, DType::kE4M3, 0), 0x1p-6F)
      << "the block scales should be subnormal";
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 6, 18}) expect_right(layer, random_batch(spec, tokens, 2, dtype));
  }
}

}  // namespace
}  // namespace switchglu::test
