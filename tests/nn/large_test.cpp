// Offsets past 2^31. These need up to 6 GB, so they run only when asked for:
//   switchglu_tests --gtest_also_run_disabled_tests --gtest_filter='Large*'

#include <cmath>

#include "bench/machine.h"
#include "switchglu/gated.h"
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

TEST_P(Large, DISABLED_MoreThan2To31ElementsToActivate) {
  constexpr std::int64_t kWidth = 1 << 12;
  constexpr std::int64_t kRows = (1 << 18) + 1;
  const Device device = GetParam().device;
  const bench::Array gate_up(device, DType::kBFloat16, {kRows, 2 * kWidth});
  const bench::Array y(device, DType::kBFloat16, {kRows, kWidth});
  // In the last row every byte is 0x40, so gate and up are both 3. The other rows stay NaN.
  constexpr std::int64_t kRowBytes = 4 * kWidth;
  bench::machine_for(device).fill(
      static_cast<std::byte*>(gate_up.mutable_view().data) + (kRows - 1) * kRowBytes,
      std::byte{0x40}, kRowBytes);
  swiglu(gate_up.view(), y.mutable_view(), {.max_isa = GetParam().isa});
  expect_close(y.read((kRows - 1) * kWidth, kWidth),
               std::vector<double>(kWidth, 9 / (1 + std::exp(-3))), DType::kBFloat16);
  EXPECT_TRUE(y.guards_intact());
}

}  // namespace
}  // namespace switchglu::test
