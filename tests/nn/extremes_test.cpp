// Values at the edges of the activations and of the 16-bit types.

#include <gtest/gtest-spi.h>

#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/import.h"
#include "testing/reference.h"
#include "tests/support/rescaled_glu.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Extremes);

/// Float32 weights that are zero but for their first column.
class FirstColumnGlu {
 public:
  static constexpr std::int64_t kHidden = 16;

  FirstColumnGlu(std::int64_t experts, std::int64_t width)
      : experts_(experts),
        width_(width),
        gate_(experts * width * kHidden),
        up_(gate_),
        down_(gate_) {}

  /// On `unit_batch`, gives one of an expert's neurons this gate, up and weight in every output.
  void set(std::int64_t expert, std::int64_t neuron, float gate, float up, float down) {
    gate_[(expert * width_ + neuron) * kHidden] = gate;
    up_[(expert * width_ + neuron) * kHidden] = up;
    for (std::int64_t row = 0; row < kHidden; ++row) {
      down_[(expert * kHidden + row) * width_ + neuron] = down;
    }
  }

  [[nodiscard]] Weights weights() const {
    const Shape inward{experts_, width_, kHidden};
    return {{"switch_mlp.gate_proj.weight", {gate_.data(), DType::kFloat32, inward}},
            {"switch_mlp.up_proj.weight", {up_.data(), DType::kFloat32, inward}},
            {"switch_mlp.down_proj.weight",
             {down_.data(), DType::kFloat32, {experts_, kHidden, width_}}}};
  }

  /// Tokens of all ones, each sent to every expert with a score of one.
  [[nodiscard]] Batch unit_batch(std::int64_t tokens, DType dtype) const {
    return {dtype,
            tokens,
            experts_,
            std::vector<float>(tokens * kHidden, 1),
            bench::random_ids(tokens, experts_, experts_, 0),
            std::vector<float>(tokens * experts_, 1)};
  }

 private:
  std::int64_t experts_, width_;
  std::vector<float> gate_, up_, down_;
};

Format int4_format(DType scales, bool is_symmetric) {
  return with_zero_points(make_format("affine", 4, 64, scales), is_symmetric).value_or(Format{});
}

/// Holds each element of `y` to the bound of docs/numerics.md that has no exception.
void expect_bounded(const StoredGlu& layer, const Batch& batch, const std::vector<double>& y) {
  const std::vector<double> bound = reference::worst_error(
      layer, std::vector<double>(batch.x.begin(), batch.x.end()), batch.ids,
      std::vector<double>(batch.scores.begin(), batch.scores.end()), batch.dtype);
  const std::vector<double> expected = bench::expected_result(layer, batch);
  ASSERT_EQ(y.size(), bound.size());
  for (std::size_t i = 0; i < bound.size(); ++i) {
    if (std::abs(y[i] - expected[i]) <= bound[i]) continue;
    ADD_FAILURE() << "token " << i / (y.size() / batch.tokens) << " has " << y[i] << " for "
                  << expected[i] << ", past the worst-case bound of " << bound[i];
    return;
  }
}

TEST_P(Extremes, WeightsOfAnyMagnitudeInRowsThatDiffer) {
  struct Case {
    DType weights, x;
    int up, down;
  };
  constexpr DType kHalf = DType::kFloat16;
  constexpr DType kBrain = DType::kBFloat16;
  // With float16 input, one projection's weights are past its range and the other's below it.
  const Case cases[] = {{kBrain, kBrain, 60, -60},
                        {kBrain, kBrain, -60, 60},
                        {kBrain, kHalf, 30, -36},
                        {kHalf, kHalf, 12, -9},
                        {kHalf, kHalf, -6, 4}};
  const auto by_row = [](int least) {
    return [least](std::int64_t row, std::int64_t /*column*/) {
      return least + static_cast<int>(row * 7 % 11 / 2);
    };
  };
  for (const auto& [weights, x, up, down] : cases) {
    std::vector formats{int4_format(weights, false), int4_format(weights, true),
                        make_format("fp8", 0, 64, weights)};
    for (const auto* mode : {"affine", "mxfp4", "mxfp8", "none"})
      formats.push_back(make_format(mode, 0, 0, weights));
    for (const Format& format : formats) {
      SCOPED_TRACE(testing::Message() << to_string(format) << ", " << up << ", " << down);
      const GluSpec spec = make_glu_spec(format, 2, 320, 192);
      RescaledGlu glu(spec);
      glu.rescale("up_proj", by_row(up));
      glu.rescale("down_proj", by_row(down));
      const Layer layer = load(glu.weights(), glu.options());
      for (const int tokens : {1, 7, 20}) {
        Batch batch = bench::random_batch(spec, tokens, 2, x);
        for (float& score : batch.scores) score /= 16;
        expect_right(layer, batch);
      }
    }
  }
}

// The result is all the small groups', so it shows any digits that the large one costs them.
TEST_P(Extremes, ALargeScaleThatMeetsZerosLeavesItsRowAlone) {
  struct Case {
    Format format;
    DType dtype;
    int power;  ///< of two, by which the large scale is larger
    bool may_round_weights;
  };
  constexpr DType kHalf = DType::kFloat16;
  constexpr DType kBrain = DType::kBFloat16;
  std::vector<Case> cases{{int4_format(kHalf, false), kHalf, 20, false},
                          {int4_format(kBrain, false), kHalf, 14, true},
                          {int4_format(kBrain, true), kHalf, 7, true},
                          {int4_format(kBrain, true), kHalf, 14, false},
                          {make_format("fp8", 0, 64, kHalf), kHalf, 14, true},
                          {make_format("fp8", 0, 64, kHalf), kHalf, 22, false},
                          {make_format("fp8", 0, 64, kBrain), kBrain, 60, true}};
  for (const auto& [dtype, harmless, harmful] : {std::tuple{kHalf, 7, 14}, {kBrain, 60, 124}}) {
    std::vector formats{int4_format(dtype, false), int4_format(dtype, true)};
    for (const int bits : {2, 3, 4, 8}) formats.push_back(make_format("affine", bits, 64, dtype));
    for (const Format& format : formats) {
      cases.push_back({format, dtype, harmless, true});
      // float16 has room for such scales beside stored zero points.
      const bool has_room = dtype == kHalf && format == int4_format(kHalf, false);
      cases.push_back({format, dtype, has_room ? 12 : harmful, has_room});
    }
  }
  for (const auto& [format, dtype, power, may_round_weights] : cases) {
    SCOPED_TRACE(testing::Message() << to_string(format) << ", 2^" << power);
    const GluSpec spec = make_glu_spec(format, 2, 512, 64);
    RescaledGlu glu(spec);
    for (const char* projection : {"gate_proj", "up_proj"}) {
      glu.rescale(projection, [large = power](std::int64_t /*row*/, std::int64_t group) {
        return group == 0 ? large : 0;
      });
    }
    const Layer layer = load(glu.weights(), glu.options());
    const SyntheticGlu ordinary(spec);
    const auto kernel_of = [&, type = dtype](const Layer& loaded) {
      return loaded.packed.plan(80, 2, type, GetParam().options()).kernel;
    };
    const std::string usual = kernel_of(load(ordinary));
    const bool rounds_weights = usual.starts_with("prefill") || usual.starts_with("matrix");
    EXPECT_EQ(kernel_of(layer) == usual, may_round_weights || !rounds_weights) << usual;

    for (const int tokens : {1, 7, 80}) {
      Batch batch = bench::random_batch(spec, tokens, 2, dtype);
      for (std::size_t i = 0; i < batch.x.size(); ++i) {
        if (i % spec.hidden_size() < 64) batch.x[i] = 0;
      }
      expect_right(layer, batch);
    }
  }
}

TEST_P(Extremes, Float16SurvivesAProductOf90000) {
  FirstColumnGlu glu(1, 200);
  glu.set(0, 3, 300, 300, 1e-4F);
  glu.set(0, 70, 2, 3, 1);  // of ordinary size, far from the others in the row
  glu.set(0, 199, 3000, -3000, 1e-6F);
  const Layer layer = load(glu.weights(), {});
  for (const int tokens : {1, 7, 20}) expect_right(layer, glu.unit_batch(tokens, DType::kFloat16));
}

TEST_P(Extremes, Float16OverflowInSomeTokensLeavesTheOthersAlone) {
  const GluSpec spec = small_spec(4, 256, 448, DType::kFloat16);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 20, 150}) {
    Batch batch = bench::random_batch(spec, tokens, 2, DType::kFloat16);
    for (std::int64_t i = 0; i < std::ssize(batch.x); ++i) {
      if (i / spec.hidden_size() % 3 == 0) batch.x[i] *= 256;
    }
    for (float& score : batch.scores) score /= 64;
    expect_right(layer, batch);
  }
}

TEST_P(Extremes, InputsOfAnyMagnitudeAndWithOutliers) {
  GluSpec spec = small_spec();
  spec.gate.has_bias = true;  // so that the result is linear in tiny inputs, not zero
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 7}) {
    for (const float magnitude : {0.0F, 0x1p-60F, 1.0F, 0x1p40F}) {
      Batch batch = bench::random_batch(spec, tokens, 2, DType::kBFloat16);
      for (std::size_t i = 0; i < batch.x.size(); ++i)
        batch.x[i] *= magnitude * (i % 50 == 0 ? 1024.0F : 1.0F);
      expect_right(layer, batch);
    }
  }
}

TEST_P(Extremes, SquaredReluKeepsTheBoundWithOutliers) {
  for (const DType dtype : kFloatTypes) {
    GluSpec spec = small_spec(2, 256, 128, dtype);
    spec.activation.kind = Activation::Kind::kRelu2;
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    for (const int tokens : {1, 7, 80}) {
      // The squares pass float16's range, and the small scores bring the result back into it.
      Batch batch = bench::random_batch(spec, tokens, 2, dtype);
      for (std::size_t i = 0; i < batch.x.size(); i += 50) batch.x[i] *= 2048;
      for (float& score : batch.scores) score /= 1024;
      expect_bounded(layer.stored, batch, run(layer.packed, batch));
    }
  }
}

// Nothing of the outlier is in the result, so all that a kernel's arithmetic leaves of it is error.
TEST_P(Extremes, AnOutlierThatMeetsZeroWeightsLeavesLittleBehind) {
  for (const DType dtype : kFloatTypes) {
    const GluSpec spec = small_spec(2, 256, 128, dtype);
    const SyntheticGlu synthetic(spec);
    Weights weights = synthetic.weights();
    // In every row of gate and up, column 0 gets code 8 and each offset is -8 times its scale.
    const TensorView codes = weights.at("switch_mlp.gate_proj.weight");
    const TensorView scales = weights.at("switch_mlp.gate_proj.scales");
    const auto* first_word = static_cast<const std::uint32_t*>(codes.data);
    std::vector<std::uint32_t> words(first_word, first_word + codes.shape.elements());
    for (std::size_t i = 0; i < words.size(); i += codes.shape[-1])
      words[i] = (words[i] & ~15U) | 8;
    std::vector<std::byte> offsets(scales.bytes());
    for (std::int64_t i = 0; i < scales.shape.elements(); ++i) {
      write_float(offsets.data(), dtype, i, -8 * read_float(scales.data, dtype, i));
    }
    for (const std::string module : {"switch_mlp.gate_proj", "switch_mlp.up_proj"}) {
      weights.at(module + ".weight").data = words.data();
      weights.at(module + ".scales").data = scales.data;
      weights.at(module + ".biases").data = offsets.data();
    }
    const Layer layer = load(weights, {});
    for (const int tokens : {1, 7, 20}) {
      for (const float outlier : {3008.0F, 57344.0F}) {
        Batch batch = bench::random_batch(spec, tokens, 2, dtype);
        for (std::size_t i = 0; i < batch.x.size(); i += spec.hidden_size()) batch.x[i] = outlier;
        expect_bounded(layer.stored, batch, run(layer.packed, batch));
        if (dtype != DType::kFloat32 && outlier < 4000) expect_right(layer, batch);
      }
    }
  }
}

TEST_P(Extremes, TheWorstCaseBoundHoldsWithOutliersInEveryFormat) {
  for (int turn = 0; const Format& format : all_formats()) {
    const GluSpec spec = make_glu_spec(format, 2, 256, 128);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    const DType dtype = kFloatTypes[turn++ % std::size(kFloatTypes)];
    SCOPED_TRACE(testing::Message() << to_string(format) << " in " << to_string(dtype));
    for (const int tokens : {1, 5, 20}) {
      // The outliers are 2^16 times the other inputs, and the result still fits float16.
      Batch batch = bench::random_batch(spec, tokens, 2, dtype);
      for (std::size_t i = 0; i < batch.x.size(); ++i) {
        batch.x[i] = std::ldexp(std::round(8 * batch.x[i]) / 8, i % 101 == 0 ? 6 : -10);
      }
      expect_bounded(layer.stored, batch, run(layer.packed, batch));
    }
  }
}

TEST(WorstError, IsExceededByAResultThatIsATenthOff) {
  const GluSpec spec = small_spec(2, 64, 64);
  const SyntheticGlu synthetic(spec);
  const StoredGlu stored = import_glu(synthetic.weights(), "switch_mlp", synthetic.options());
  const Batch batch = bench::random_batch(spec, 1, 2, DType::kFloat32);
  std::vector<double> y = bench::expected_token(stored, batch, 0);
  expect_bounded(stored, batch, y);
  for (double& value : y) value *= 1.1;
  EXPECT_NONFATAL_FAILURE(expect_bounded(stored, batch, y), "the worst-case bound");
}

TEST_P(Extremes, ExpertsAreSummedBeforeRounding) {
  FirstColumnGlu glu(2, 16);
  glu.set(0, 0, 128, 2, 1);  // silu(128) is 128 in float32
  glu.set(0, 1, 128, 1.0F / 128, 1);
  glu.set(1, 0, 128, 2, -1);
  const Layer layer = load(glu.weights(), {});
  for (const int tokens : {1, 8}) {
    const Batch batch = glu.unit_batch(tokens, DType::kBFloat16);
    EXPECT_EQ(run(layer.packed, batch), std::vector<double>(batch.x.size(), 257 - 256));
  }
}

TEST_P(Extremes, ClippedSwiGluAppliesBothClamps) {
  FirstColumnGlu glu(1, 16);
  glu.set(0, 0, 20, -20, 1);
  const Layer layer = load(glu.weights(), {.activation = Activation::Kind::kClippedSwiGLU});
  const double clamped = 7 / (1 + std::exp(-1.702 * 7)) * (-7 + 1);
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 8}) {
      const Batch batch = glu.unit_batch(tokens, dtype);
      expect_close(run(layer.packed, batch), std::vector<double>(batch.x.size(), clamped), dtype);
    }
  }
}

TEST_P(Extremes, HugeGatesDoNotOverflowTheSigmoid) {
  FirstColumnGlu glu(1, 16);
  glu.set(0, 0, -1e4F, 1, 1);
  glu.set(0, 1, 1e4F, 1, 1e-3F);
  for (const auto kind : {Activation::Kind::kSwiGLU, Activation::Kind::kGeGLU}) {
    expect_right(load(glu.weights(), {.activation = kind}), glu.unit_batch(1, DType::kFloat32));
  }
}

}  // namespace
}  // namespace switchglu::test
