#include "switchglu/switch_linear.h"
#include "checkpoint/import.h"
#include "testing/reference.h"
#include "tests/support/target.h"
#include "tests/support/threads.h"

namespace switchglu::test {
namespace {

using bench::Array;

class Linear : public OnEveryTarget {
 protected:
  static void expect_right(const SwitchLinear& linear, const StoredProjection& stored,
                           const GluSpec& spec, std::int64_t tokens, DType dtype, bool x_per_pair) {
    constexpr int kTopK = 3;
    const std::int64_t pairs = tokens * kTopK;
    const Batch rows = bench::random_batch(spec, x_per_pair ? pairs : tokens, 1, dtype);
    std::vector<std::int64_t> ids = bench::random_ids(tokens, kTopK, spec.experts(), 0);
    ids[1] = -1;

    const Device device = linear.device();
    const Plan plan = linear.plan(tokens, kTopK, dtype, GetParam().options());
    expect_on_target(plan);
    Array x(
        device, dtype,
        x_per_pair ? Shape{tokens, kTopK, spec.hidden_size()} : Shape{tokens, spec.hidden_size()});
    Array indices(device, DType::kInt32, {tokens, kTopK});
    const Array y(device, dtype, {tokens, kTopK, linear.out_features()});
    const Array workspace(device, DType::kUInt8, {static_cast<std::int64_t>(plan.workspace_bytes)});
    x.write(rows.x);
    indices.write(ids);
    linear.forward(x.view(), indices.view(), y.mutable_view(),
                   {workspace.mutable_view().data, plan.workspace_bytes}, GetParam().options());

    const std::vector<double> actual = y.read();
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const auto row = bench::row_of(rows.x, rows.tokens, x_per_pair ? pair : pair / kTopK);
      expect_close(
          bench::row_of(actual, pairs, pair),
          reference::linear(stored, ids[pair], std::vector<double>(row.begin(), row.end())), dtype);
    }
    EXPECT_TRUE(y.guards_intact() && workspace.guards_intact());
  }
};

INSTANTIATE_TEST_SUITE_P(, Linear, testing::ValuesIn(targets_on(Path::kGatherQmm)),
                         testing::PrintToStringParamName());

TEST_P(Linear, SharedAndOwnRowsOfX) {
  GluSpec spec = small_spec(5, 160, 96);
  spec.up.has_bias = true;
  const SyntheticGlu synthetic(spec);
  const LoadOptions options{.device = GetParam().device, .group_size = 32};
  const auto linear =
      SwitchLinear::from_weights(synthetic.weights(), "switch_mlp.up_proj", options);
  const StoredProjection stored =
      import_projection(synthetic.weights(), "switch_mlp.up_proj", options);
  EXPECT_EQ(linear.num_experts(), 5);
  EXPECT_EQ(linear.in_features(), 160);
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 6, 120}) {
      for (const bool x_per_pair : {false, true}) {
        expect_right(linear, stored, spec, tokens, dtype, x_per_pair);
      }
    }
  }
}

// Two experts have 26 tiles between them, so each count gives a thread another part of a block.
TEST_P(Linear, MoreThreadsThanBlocks) {
  GluSpec spec = small_spec(5, 192, 64);
  spec.up.rows = 200;
  spec.up.has_bias = true;
  const SyntheticGlu synthetic(spec);
  const LoadOptions options{.device = GetParam().device, .group_size = 64};
  const auto linear =
      SwitchLinear::from_weights(synthetic.weights(), "switch_mlp.up_proj", options);
  const StoredProjection stored =
      import_projection(synthetic.weights(), "switch_mlp.up_proj", options);
  for (const int threads : {9, 13, 26}) {
    const Threads scope(threads);
    for (const DType dtype : kFloatTypes) expect_right(linear, stored, spec, 1, dtype, false);
  }
}

}  // namespace
}  // namespace switchglu::test
