// Layers whose experts differ in format or have act-order permutations, and unpacking.

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "switchglu/moe_block.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Banks);
using Unpacking = OnEveryTarget;
SWITCHGLU_ON_EACH_DEVICE(Unpacking);

constexpr std::int64_t kHidden = 192;
constexpr std::int64_t kWidth = 128;

Format affine(int bits) { return make_format("affine", bits, 64, DType::kFloat16); }
Format unquantized() { return make_format("none", 0, 0, DType::kFloat16); }

/// Random weights, to which column orders can be added.
class MixedLayer : public SyntheticWeights {
 public:
  /// A module for each expert.
  void add_experts(const std::vector<Format>& formats, const std::string& prefix = "switch_mlp") {
    for (std::size_t i = 0; i < formats.size(); ++i) {
      add_glu(*this, prefix + "." + std::to_string(i),
              make_glu_spec(formats[i], 1, kHidden, kWidth), i, false);
    }
  }

  /// The same `seed` gives the same orders.
  void add_order(const std::string& module, const Shape& shape, unsigned seed) {
    std::vector<std::int32_t>& order = orders_.emplace_back(shape.elements());
    std::mt19937 random(seed);
    for (auto row = order.begin(); row != order.end(); row += shape[-1]) {
      std::iota(row, row + shape[-1], 0);
      std::shuffle(row, row + shape[-1], random);
    }
    extra_.emplace(module + ".column_order", TensorView{order.data(), DType::kInt32, shape});
  }

  [[nodiscard]] Weights all() const {
    Weights tensors = weights();
    tensors.insert(extra_.begin(), extra_.end());
    return tensors;
  }

 private:
  std::deque<std::vector<std::int32_t>> orders_;
  Weights extra_;
};

Batch batch_of(std::int64_t experts, std::int64_t tokens, DType dtype) {
  Batch batch = bench::random_batch(small_spec(experts, kHidden, kWidth), tokens, 3, dtype);
  batch.ids.back() = -1;
  return batch;
}

void expect_same(const Weights& actual, const Weights& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    SCOPED_TRACE(name);
    ASSERT_TRUE(actual.contains(name));
    const TensorView& other = actual.at(name);
    ASSERT_EQ(other.dtype, tensor.dtype);
    ASSERT_EQ(other.shape, tensor.shape);
    EXPECT_EQ(std::memcmp(other.data, tensor.data, tensor.bytes()), 0);
  }
}

TEST_P(Banks, ExpertsMayDifferInFormat) {
  MixedLayer sample;
  sample.add_experts({affine(4), unquantized(), affine(4), affine(8), affine(4), affine(8)});
  const Layer layer = load(sample.all(), {});
  ASSERT_EQ(layer.stored.banks.size(), 3);
  EXPECT_EQ(layer.packed.num_experts(), 6);
  EXPECT_THAT(layer.packed.plan(1, 2).reason, testing::HasSubstr("3 formats"));
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 5, 40}) {
      Batch batch = batch_of(6, tokens, dtype);
      expect_right(layer, batch);
      batch.scores.clear();
      expect_right(layer, batch);
    }
  }
}

TEST_P(Banks, ActOrderFollowsEachExpertsPermutation) {
  MixedLayer sample;
  add_glu(sample, "switch_mlp", make_glu_spec(affine(4), 4, kHidden, kWidth, true), 1);
  const Layer natural = load(sample.all(), {});
  sample.add_order("switch_mlp.gate_proj", {4, kHidden}, 1);
  sample.add_order("switch_mlp.up_proj", {4, kHidden}, 1);
  sample.add_order("switch_mlp.down_proj", {4, kWidth}, 2);
  const Layer layer = load(sample.all(), {});
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {1, 5, 40}) expect_right(layer, batch_of(4, tokens, dtype));
  }
  const Batch batch = batch_of(4, 1, DType::kFloat32);
  EXPECT_NE(run(layer.packed, batch), run(natural.packed, batch));
}

TEST_P(Banks, BothMayBeInHostMemory) {
  MixedLayer mixed;
  mixed.add_experts({affine(4), unquantized(), affine(4), affine(8), affine(4), affine(8)});
  MixedLayer ordered;
  add_glu(ordered, "switch_mlp", make_glu_spec(affine(4), 6, kHidden, kWidth, true), 1);
  ordered.add_order("switch_mlp.gate_proj", {6, kHidden}, 1);
  ordered.add_order("switch_mlp.up_proj", {6, kHidden}, 1);
  for (const MixedLayer* sample : {&mixed, &ordered}) {
    const Layer layer = load(sample->all(), {.cached_experts = 2});
    for (const int tokens : {1, 3, 300}) expect_right(layer, batch_of(6, tokens, DType::kFloat16));
  }
}

TEST_P(Banks, GateAndUpInOrdersOfTheirOwnAreNotFused) {
  for (const bool is_gate_permuted : {true, false}) {
    MixedLayer sample;
    add_glu(sample, "switch_mlp", make_glu_spec(affine(3), 4, kHidden, kWidth), 1);
    if (is_gate_permuted) sample.add_order("switch_mlp.gate_proj", {4, kHidden}, 1);
    sample.add_order("switch_mlp.up_proj", {4, kHidden}, 2);
    const Layer layer = load(sample.all(), {});
    if (GetParam().path == Path::kFused) {
      const Plan plan = layer.packed.plan(1, 2, DType::kFloat32, GetParam().options());
      EXPECT_EQ(plan.path, Path::kGatherQmm);
      EXPECT_THAT(plan.reason, testing::HasSubstr("act-order"));
      continue;
    }
    for (const DType dtype : kFloatTypes) {
      for (const int tokens : {1, 5, 40}) expect_right(layer, batch_of(4, tokens, dtype));
    }
  }
}

TEST_P(Unpacking, ALongCallOfSeveralBanksRunsInChunks) {
  MixedLayer sample;
  sample.add_experts({affine(4), affine(8), affine(4), unquantized()});
  sample.add_order("switch_mlp.2.gate_proj", {kHidden}, 1);
  sample.add_order("switch_mlp.2.up_proj", {kHidden}, 1);
  const Layer layer = load(sample.all(), {});
  constexpr int kTopK = kMaxTopK;
  constexpr std::int64_t kTokens = 3000;  // A chunk has 2,730.
  Batch batch =
      bench::random_batch(small_spec(4, kHidden, kWidth), kTokens, kTopK, DType::kBFloat16);
  for (std::size_t pair = 0; pair < batch.ids.size(); ++pair) {
    if (pair % kTopK > 2) batch.ids[pair] = -1;
  }
  const std::vector<double> y = run(layer.packed, batch);
  for (const std::int64_t token : {0, 2729, 2730, 2999}) {
    expect_close(bench::row_of(y, kTokens, token),
                 bench::expected_token(layer.stored, batch, token), batch.dtype);
  }
}

TEST_P(Unpacking, RestoresEveryFormatBitForBit) {
  for (const Format& format : all_formats()) {
    SCOPED_TRACE(to_string(format));
    // Neither size fills its last N-tile or K-tile, where the format allows that.
    const std::int64_t unit = format.info().is_scaled() ? format.group_size : 23;
    const GluSpec spec = make_glu_spec(format, 3, 3 * unit, 5 * unit, true);
    const SyntheticGlu synthetic(spec);
    const Layer layer = load(synthetic);
    const OwnedWeights unpacked = layer.packed.unpack();
    for (const auto& [name, tensor] : synthetic.weights()) {
      if (name.ends_with(".bias") || name.ends_with(".global_scale")) continue;
      const TensorView& restored = unpacked.tensors.at(name.substr(name.find('.') + 1));
      ASSERT_EQ(restored.bytes(), tensor.bytes()) << name;
      EXPECT_EQ(std::memcmp(restored.data, tensor.data, tensor.bytes()), 0) << name;
    }
    // On a GPU, this round trip stays on the device.
    const OwnedWeights on_device = layer.packed.unpack(GetParam().device);
    EXPECT_EQ(on_device.tensors.at("up_proj.weight").device, GetParam().device);
    const SwitchGLU again =
        SwitchGLU::from_weights(on_device.tensors, "", {.device = GetParam().device});
    EXPECT_EQ(again.descriptor(), layer.packed.descriptor());
    expect_same(SwitchGLU::from_weights(on_device.tensors, "").unpack().tensors, unpacked.tensors);
    const Batch batch = bench::random_batch(spec, 3, 2, DType::kFloat32);
    EXPECT_EQ(run(again, batch), run(layer.packed, batch));
    expect_same(SwitchGLU::from_weights(unpacked.tensors, "").unpack().tensors, unpacked.tensors);
  }
}

TEST_P(Unpacking, KeepsBanksAndColumnOrders) {
  MixedLayer sample;
  sample.add_experts({unquantized(), affine(4), affine(4)});
  for (const char* projection : {"gate_proj", "up_proj"}) {
    sample.add_order(std::string("switch_mlp.1.") + projection, {kHidden}, 1);
  }
  sample.add_order("switch_mlp.2.down_proj", {kWidth}, 2);
  const Layer layer = load(sample.all(), {});
  const OwnedWeights unpacked = layer.packed.unpack();
  EXPECT_EQ(unpacked.tensors.at("0.up_proj.weight").dtype, DType::kFloat16);
  const SwitchGLU again =
      SwitchGLU::from_weights(unpacked.tensors, "", {.device = GetParam().device});
  const Batch batch = batch_of(3, 5, DType::kFloat32);
  EXPECT_EQ(run(again, batch), run(layer.packed, batch));
}

TEST_P(Unpacking, ABlockGivesBackItsRouterAndItsSharedExpert) {
  // The first shared expert is folded into the others, and the second cannot be.
  for (const std::int64_t shared_width : {2 * kWidth, kWidth / 2}) {
    SyntheticWeights block;
    add_glu(block, "switch_mlp", make_glu_spec(affine(4), 4, kHidden, kWidth), 1);
    add_glu(block, "shared_expert", make_glu_spec(affine(4), 1, kHidden, shared_width), 2, false);
    block.add_projection("gate", {affine(8), 1, 4, kHidden}, 3, false);
    block.add_projection("shared_expert_gate", {affine(8), 1, 1, kHidden}, 4, false);
    block.add_factors("gate.e_score_correction_bias", DType::kFloat32, {4}, 5);
    const RoutingRule rule{.top_k = 2, .scoring = RoutingRule::Scoring::kSigmoid};
    const MoeBlock packed =
        MoeBlock::from_weights(block.weights(), "", rule, {.device = GetParam().device});
    expect_same(packed.unpack().tensors, block.weights());
  }
}

TEST(ColumnOrder, MustBeAPermutation) {
  const SyntheticGlu synthetic(small_spec(1, 64, 64));
  std::vector<std::int32_t> order(64);
  std::iota(order.rbegin(), order.rend(), 0);
  Weights weights = synthetic.weights();
  weights["switch_mlp.down_proj.column_order"] = {order.data(), DType::kInt32, {1, 64}};
  const auto load = [&] { SwitchGLU::from_weights(weights, "switch_mlp"); };
  EXPECT_NO_THROW(load());
  order[5] = 64;
  EXPECT_THAT(load, refusal("is not a permutation of 64 columns"));
}

}  // namespace
}  // namespace switchglu::test
