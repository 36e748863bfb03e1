// A block against float64, given its own choice of experts. tests/python checks the rules against
// transformers.

#include <algorithm>
#include <cmath>

#include "checkpoint/import_block.h"
#include "ops/backend.h"
#include "switchglu/moe_block.h"
#include "testing/reference.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::Array;
using bench::row_of;

constexpr std::int64_t kExperts = 6;
constexpr std::int64_t kHidden = 192;
constexpr std::int64_t kWidth = 64;
constexpr RoutingRule kRule{.top_k = 2, .normalize = false};

/// The block "mlp", with a shared expert unless `shared_width` is 0.
class TestBlock {
 public:
  TestBlock(const Format& router, std::int64_t shared_width, bool is_gated) {
    add("switch_mlp.", "mlp.switch_mlp.", small_spec(kExperts, kHidden, kWidth));
    add_matrix("mlp.gate.", router, kExperts);
    if (shared_width == 0) return;
    add("switch_mlp.", "mlp.shared_expert.", small_spec(1, kHidden, shared_width));
    if (is_gated) add_matrix("mlp.shared_expert_gate.", small_spec().gate.format, 1);
  }

  Weights weights;

 private:
  void add_matrix(const std::string& name, const Format& format, std::int64_t rows) {
    GluSpec spec = make_glu_spec(format, 1, kHidden, kWidth, true);
    spec.gate.rows = rows;
    add("switch_mlp.gate_proj.", name, spec);
  }

  /// A stack of one loses that dimension.
  void add(const std::string& from, const std::string& to, const GluSpec& spec) {
    sources_.push_back(std::make_unique<SyntheticGlu>(spec, sources_.size()));
    for (auto [name, tensor] : sources_.back()->weights()) {
      if (!name.starts_with(from)) continue;
      const Shape stacked = std::exchange(tensor.shape, {});
      for (int axis = spec.experts() == 1 ? 1 : 0; axis < stacked.rank(); ++axis) {
        tensor.shape.push_back(stacked[axis]);
      }
      weights.emplace(to + name.substr(from.size()), tensor);
    }
  }

  std::vector<std::unique_ptr<SyntheticGlu>> sources_;
};

/// Also checks that no other expert is clearly better than the chosen ones.
std::vector<double> expected_token(const StoredBlock& block, std::span<const double> x,
                                   std::span<const std::int64_t> ids) {
  std::vector<double> scores = reference::linear(block.router, 0, x);
  double sum = 0;
  for (double& score : scores) sum += score = std::exp(score);
  std::vector<double> chosen;
  for (const std::int64_t id : ids) chosen.push_back(std::exchange(scores.at(id), 0) / sum);
  EXPECT_LE(std::ranges::max(scores) / sum, chosen.back() * 1.001);

  std::vector<double> y = reference::switch_glu(block.experts, x, ids, chosen);
  if (!block.shared) return y;
  const double gate =
      block.shared_gate ? 1 / (1 + std::exp(-reference::linear(*block.shared_gate, 0, x)[0])) : 1;
  const auto shared =
      reference::switch_glu(*block.shared, x, std::array{std::int64_t{0}}, std::array{gate});
  std::ranges::transform(y, shared, y.begin(), std::plus{});
  return y;
}

class Block : public OnEveryTarget {
 protected:
  static void expect_right(const TestBlock& sample, const std::string& reason) {
    const LoadOptions on_target{.device = GetParam().device};
    const MoeBlock block = MoeBlock::from_weights(sample.weights, "mlp", kRule, on_target);
    const StoredBlock stored = import_block(sample.weights, "mlp", kRule, {});
    EXPECT_THAT(block.plan(1).reason, testing::HasSubstr(reason));
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 5, 130}) expect_right(block, stored, dtype, tokens);
    }
  }

  static void expect_right(const MoeBlock& block, const StoredBlock& stored, DType dtype,
                           std::int64_t tokens) {
    SCOPED_TRACE(testing::Message() << tokens << " tokens of " << to_string(dtype));
    const Options options = GetParam().options();
    const Plan plan = block.plan(tokens, dtype, options);
    expect_on_target(plan);
    const Array x = random_array(dtype, {tokens, kHidden});
    const Array y(block.device(), dtype, {tokens, kHidden});
    const Array indices(block.device(), DType::kInt32, {tokens, kRule.top_k});
    const Array scores(block.device(), DType::kFloat32, {tokens, kRule.top_k});
    Array workspace = workspace_of(plan.workspace_bytes);
    block.route(x.view(), {indices.mutable_view(), scores.mutable_view()}, context_of(workspace),
                options);
    const std::vector<std::int64_t> ids = indices.read_ints();
    workspace.poison();
    block.forward(x.view(), y.mutable_view(), context_of(workspace), options);

    const auto [inputs, actual] = std::pair{x.read(), y.read()};
    for (std::int64_t token = 0; token < tokens && !HasFailure(); token += 1 + tokens / 200) {
      expect_close(
          row_of(actual, tokens, token),
          expected_token(stored, row_of(inputs, tokens, token), row_of(ids, tokens, token)), dtype);
    }
    EXPECT_TRUE(y.guards_intact() && indices.guards_intact() && scores.guards_intact() &&
                workspace.guards_intact());
  }

  const Format eight_bits_ = make_format("affine", 8, 64, DType::kBFloat16);
};

INSTANTIATE_TEST_SUITE_P(, Block, testing::ValuesIn(all_targets()),
                         testing::PrintToStringParamName());

TEST_P(Block, WithoutASharedExpert) {
  expect_right({eight_bits_, 0, false}, "");
  expect_right({make_format("none", 0, 0, DType::kBFloat16), 0, false}, "");
}

TEST_P(Block, ASharedExpertLikeTheOthersJoinsThem) {
  expect_right({eight_bits_, kWidth, false}, "among the others");
  expect_right({small_spec().gate.format, 3 * kWidth, true}, "among the others");
}

TEST_P(Block, AnyOtherRunsApart) {
  expect_right({eight_bits_, 96, false}, "runs after them");
  expect_right({eight_bits_, 96, true}, "runs after them");
}

TEST_P(Block, ANanRowStaysInItsRow) {
  const MoeBlock block = MoeBlock::from_weights(TestBlock(eight_bits_, kWidth, true).weights, "mlp",
                                                kRule, {.device = GetParam().device});
  const Options options = GetParam().options();
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {2, 11, 200}) {
      Array x = random_array(dtype, {tokens, kHidden});
      const Array y(block.device(), dtype, {tokens, kHidden});
      const Array workspace = workspace_of(block.plan(tokens, dtype, options).workspace_bytes);
      block.forward(x.view(), y.mutable_view(), context_of(workspace), options);
      const auto [inputs, clean] = std::pair{x.read(), y.read()};
      std::vector<float> spoilt(inputs.begin(), inputs.end());
      spoilt[kHidden] = NAN;
      x.write(spoilt);
      block.forward(x.view(), y.mutable_view(), context_of(workspace), options);
      for (std::size_t i = 0; const double value : y.read()) {
        ASSERT_TRUE(i / kHidden == 1 ? std::isnan(value) : value == clean[i]) << i;
        ++i;
      }
    }
  }
}

TEST_P(Block, MoreTokensThanOneChunk) {
  const TestBlock sample(eight_bits_, 32, true);
  expect_right(MoeBlock::from_weights(sample.weights, "mlp", kRule, {.device = GetParam().device}),
               import_block(sample.weights, "mlp", kRule, {}), DType::kBFloat16,
               kMaxChunkPairs + 300);
}

}  // namespace
}  // namespace switchglu::test
