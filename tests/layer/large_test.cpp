// Offsets past 2^31. These need up to 6 GB, so they run only when asked for:
//   switchglu_tests --gtest_also_run_disabled_tests --gtest_filter='Large*'

#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Large);

TEST_P(Large, DISABLED_MoreThan2To31Outputs) {
  const GluSpec spec = small_spec(8, 7168, 32);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  Batch batch = bench::random_batch(spec, 37450, 8, DType::kBFloat16);
  for (const bool with_scores : {true, false}) {
    if (!with_scores) batch.scores.clear();
    const bench::StagedCall call(layer.packed, batch, GetParam().options());
    expect_on_target(call.plan);
    call.run(layer.packed);
    const std::vector<double> last = bench::expected_token(layer.stored, batch, batch.tokens - 1);
    const std::int64_t length = std::ssize(last);
    expect_close(call.y.read((batch.tokens - 1) * length, length), last, batch.dtype);
    EXPECT_TRUE(call.y.guards_intact());
  }
}

TEST_P(Large, DISABLED_MoreThan2To31WeightsInAProjection) {
  const GluSpec spec =
      make_glu_spec(make_format("affine", 2, 128, DType::kBFloat16), 1030, 2048, 1024);
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 5}) {
    Batch batch = bench::random_batch(spec, tokens, 1, DType::kBFloat16);
    batch.ids.back() = spec.experts() - 1;
    expect_right(layer, batch);
  }
}

}  // namespace
}  // namespace switchglu::test
