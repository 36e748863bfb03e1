// Routings and token counts that other kernels get wrong.

#include <algorithm>
#include <cmath>

#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::random_batch;

SWITCHGLU_ON_EVERY_TARGET(Routings);

TEST_P(Routings, TokenCountsAroundEveryTileSize) {
  const GluSpec spec = small_spec(4, 128, 64);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 2, 3, 4, 8, 9, 16, 17, 32, 33, 64, 65, 129, 300}) {
    Batch batch = random_batch(spec, tokens, 4, DType::kBFloat16);
    expect_right(layer, batch);
    batch.scores.clear();
    expect_right(layer, batch);
  }
}

TEST_P(Routings, EveryCountForOneExpert) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const GluSpec spec = small_spec(1, 192, 64, dtype);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    for (int tokens = 1; tokens < 170; tokens += 7)
      expect_right(layer, random_batch(spec, tokens, 1, dtype));
  }
}

TEST_P(Routings, EveryTopK) {
  const GluSpec spec = small_spec(40, 64, 64);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (int top_k = 1; top_k <= kMaxTopK; ++top_k) {
    for (const int tokens : {1, 3}) {
      expect_right(layer, random_batch(spec, tokens, top_k, DType::kFloat16));
    }
  }
}

TEST_P(Routings, TheMostExperts) {
  const GluSpec spec = small_spec(kMaxExperts, 32, 32);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 5, 200}) {
    Batch batch = random_batch(spec, tokens, kMaxTopK, DType::kBFloat16);
    batch.ids.back() = kMaxExperts - 1;
    expect_right(layer, batch);
  }
}

TEST_P(Routings, MoreThan65535Pairs) {
  const GluSpec spec = small_spec(4, 32, 32);
  const SyntheticGlu synthetic(spec);
  expect_right(load(synthetic), random_batch(spec, 16500, 4, DType::kFloat32));
}

TEST_P(Routings, NoTokensWithNullData) {
  const SyntheticGlu synthetic(small_spec());
  const SwitchGLU layer = load(synthetic).packed;
  const Device device = layer.device();
  const Shape rows{0, layer.hidden_size()};
  expect_on_target(layer.plan(0, 2, DType::kFloat32, GetParam().options()));
  EXPECT_NO_THROW(layer.forward(
      {nullptr, DType::kFloat32, rows, device}, {nullptr, DType::kInt32, {0, 2}, device},
      TensorView{nullptr, DType::kFloat32, {0, 2}, device},
      {nullptr, DType::kFloat32, rows, device}, {}, GetParam().options()));
}

TEST_P(Routings, IdsWithoutAnExpertContributeZero) {
  GluSpec spec = small_spec(8, 192, 128, DType::kFloat16);
  spec.down.has_bias = true;
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  const std::int64_t experts = spec.experts();
  // The last is expert 1 to anything that drops the upper half of an id.
  const std::int64_t padding[] = {-1, experts, experts + 1, (std::int64_t{1} << 32) + 1};
  for (const int tokens : {1, 10, 150}) {
    for (const std::size_t every : {1, 2, 5}) {
      Batch batch = random_batch(spec, tokens, 3, DType::kFloat16);
      for (std::size_t pair = 0; pair < batch.ids.size(); pair += every) {
        batch.ids[pair] = padding[pair / every % 4];
        batch.scores[pair] = NAN;
      }
      expect_right(layer, batch, {.id_type = DType::kInt64});
      batch.scores.clear();
      expect_right(layer, batch, {.id_type = DType::kInt64});
    }
  }
}

TEST_P(Routings, AllIdsMinusOneGiveZeros) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 40, 300}) {
    Batch batch = random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    std::ranges::fill(batch.ids, -1);
    EXPECT_EQ(run(layer.packed, batch), std::vector<double>(batch.x.size()));
  }
}

TEST_P(Routings, RepeatedIdsCountTwice) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 100, 257}) {
    Batch batch = random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    std::ranges::fill(batch.ids, 1);
    expect_right(layer, batch);
  }
}

TEST_P(Routings, EveryTokenToOneOfManyExperts) {
  const GluSpec spec = small_spec(64, 128, 64);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {12, 400, 1300}) {
    Batch batch = random_batch(spec, tokens, 1, DType::kFloat16);
    std::ranges::fill(batch.ids, 37);
    expect_right(layer, batch);
  }
}

TEST_P(Routings, ANanRowStaysInItsRow) {
  const GluSpec spec = small_spec(4, 96, 96, DType::kFloat16);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {2, 11, 200}) {
      Batch batch = random_batch(spec, tokens, 2, dtype);
      const std::vector<double> clean = run(layer.packed, batch);
      batch.x[spec.hidden_size()] = NAN;
      const std::vector<double> y = run(layer.packed, batch);
      for (std::int64_t i = 0; i < std::ssize(y); ++i) {
        ASSERT_TRUE(i / spec.hidden_size() == 1 ? std::isnan(y[i]) : y[i] == clean[i]) << i;
      }
    }
  }
}

TEST_P(Routings, EveryIdAndScoreTypeAtAnyAlignment) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  const bench::Staging stagings[] = {{DType::kUInt32, DType::kFloat16, 1},
                                     {DType::kInt64, DType::kBFloat16, 2},
                                     {DType::kUInt64, DType::kFloat32, 3}};
  for (const bench::Staging& staging : stagings) {
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 9, 70}) {
        Batch batch = random_batch(small_spec(), tokens, 2, dtype);
        for (float& score : batch.scores) score = std::round(score * 64) / 64;
        expect_right(layer, batch, staging);
      }
    }
  }
}

}  // namespace
}  // namespace switchglu::test
