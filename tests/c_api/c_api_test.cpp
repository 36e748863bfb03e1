// The C API gives the C++ API's bits, and turns each of its exceptions into a status.

#include <array>
#include <map>
#include <memory>

#include "switchglu/c_api.h"
#include "switchglu/gated.h"
#include "switchglu/moe_block.h"
#include "tests/support/reference_data.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::Array;
using testing::HasSubstr;
using Handle = std::unique_ptr<switchglu_layer, decltype(&switchglu_layer_free)>;

using BlockHandle = std::unique_ptr<switchglu_block, decltype(&switchglu_block_free)>;

std::vector<switchglu_tensor> tensors_of(const Weights& weights) {
  const std::map<DType, switchglu_dtype> types{{DType::kBFloat16, SWITCHGLU_BFLOAT16},
                                               {DType::kUInt32, SWITCHGLU_UINT32},
                                               {DType::kInt64, SWITCHGLU_INT64}};
  std::vector<switchglu_tensor> tensors;
  for (const auto& [name, view] : weights) {
    tensors.push_back({name.c_str(), view.data, types.at(view.dtype), view.shape.rank(), {}});
    std::ranges::copy(view.shape, tensors.back().shape);
  }
  return tensors;
}

template <class T>
T* data_of(const Array& array) {
  return static_cast<T*>(array.mutable_view().data);
}

/// Room for the experts of six tokens.
struct Chosen {
  Chosen(Device device, int top_k)
      : indices(device, DType::kInt32, {6, top_k}), scores(device, DType::kFloat32, {6, top_k}) {}

  [[nodiscard]] Routes routes() const { return {indices.mutable_view(), scores.mutable_view()}; }
  [[nodiscard]] auto read() const { return std::pair(indices.read_ints(), scores.read()); }

  Array indices, scores;
};

switchglu_load_options defaults() {
  switchglu_load_options options{};
  options.size = sizeof options;
  return options;
}

class CApi : public OnEveryTarget {
 protected:
  switchglu_status make() {
    switchglu_layer* made = layer.get();
    const switchglu_status status = switchglu_layer_from_weights(
        tensors.data(), tensors.size(), "switch_mlp", &options, &made, &error);
    layer.reset(made);
    return status;
  }

  switchglu_status forward(const bench::StagedCall& call, std::size_t workspace_bytes) {
    const Shape slots = call.ids.view().shape;
    return switchglu_layer_forward(
        layer.get(), slots[0], static_cast<int>(slots[1]), SWITCHGLU_BFLOAT16, call.x.view().data,
        static_cast<const std::int32_t*>(call.ids.view().data),
        call.scores ? static_cast<const float*>(call.scores->view().data) : nullptr,
        call.y.mutable_view().data, call.workspace.mutable_view().data, workspace_bytes, nullptr,
        &error);
  }

  /// Checks that the layer gives `twin`'s bits.
  void expect_like(const SwitchGLU& twin) {
    const Batch batch = bench::random_batch(small_spec(), 6, 3, DType::kBFloat16);
    const bench::StagedCall call(twin, batch, Options::from_environment());
    call.run(twin);
    const std::vector<double> expected = call.y.read();
    const bench::StagedCall ours(twin, batch, Options::from_environment());
    ASSERT_EQ(forward(ours, call.plan.workspace_bytes), SWITCHGLU_OK) << error.message;
    EXPECT_EQ(ours.y.read(), expected);
  }

  void expect_refusal(switchglu_status status, const char* cause) const {
    EXPECT_EQ(status, SWITCHGLU_INVALID_INPUT);
    EXPECT_THAT(error.message, HasSubstr(cause));
  }

  const SyntheticGlu synthetic{small_spec()};
  const std::string device = to_string(GetParam().device);
  std::vector<switchglu_tensor> tensors = tensors_of(synthetic.weights());
  switchglu_load_options options = defaults();
  Handle layer{nullptr, switchglu_layer_free};
  switchglu_error error{};
};

SWITCHGLU_ON_EACH_DEVICE(CApi);

TEST_P(CApi, ExpertsMayHaveNoGate) {
  options.device = device.c_str();
  options.activation = "relu2";
  expect_refusal(make(), "belongs to a gate");
  GluSpec spec = small_spec();
  spec.activation.kind = Activation::Kind::kRelu2;
  const SyntheticGlu ungated(spec);
  tensors = tensors_of(ungated.weights());
  ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
  expect_like(
      SwitchGLU::from_weights(ungated.weights(), "switch_mlp", ungated.options(GetParam().device)));
}

TEST_P(CApi, AnExpertMapRenumbersTheIds) {
  options.device = device.c_str();
  ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
  const auto twin =
      SwitchGLU::from_weights(synthetic.weights(), "switch_mlp", {.device = GetParam().device});
  Batch batch = bench::random_batch(small_spec(), 2, 3, DType::kBFloat16);
  batch.ids = {7, -1, 0, -1, -1, 3};
  const bench::StagedCall expected(twin, batch, Options::from_environment());
  expected.run(twin);

  batch.ids = {0, 1, 2, -1, 4, 3};
  const bench::StagedCall call(twin, batch, Options::from_environment());
  Array map(GetParam().device, DType::kInt32, {4});
  map.write(std::vector<std::int64_t>{7, -1, 0, 3});
  const auto forward_mapped = [&](std::int64_t map_size) {
    return switchglu_layer_forward_mapped(
        layer.get(), 2, 3, SWITCHGLU_BFLOAT16, call.x.view().data, data_of<std::int32_t>(call.ids),
        data_of<float>(call.scores.value()), data_of<std::int32_t>(map), map_size,
        data_of<void>(call.y), data_of<void>(call.workspace), call.plan.workspace_bytes, nullptr,
        &error);
  };
  ASSERT_EQ(forward_mapped(4), SWITCHGLU_OK) << error.message;
  EXPECT_EQ(call.y.read(), expected.y.read());
  expect_refusal(forward_mapped(0), "expert_map has shape [0]");
}

TEST_P(CApi, ALayerGivesTheSameBits) {
  options.device = device.c_str();
  options.activation = "clipped_swiglu";
  options.swiglu_alpha = 2;
  options.swiglu_limit = 0.5F;
  options.first_expert = 2;
  options.expert_count = 5;
  options.batch_invariant = 1;
  ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
  EXPECT_EQ(switchglu_layer_num_experts(layer.get()), 5);
  EXPECT_EQ(switchglu_layer_hidden_size(layer.get()), 192);
  EXPECT_EQ(switchglu_layer_intermediate_size(layer.get()), 128);
  const auto twin = SwitchGLU::from_weights(synthetic.weights(), "switch_mlp",
                                            {.device = GetParam().device,
                                             .activation = Activation::Kind::kClippedSwiGLU,
                                             .swiglu_alpha = 2,
                                             .swiglu_limit = 0.5F,
                                             .batch_invariant = true,
                                             .experts = ExpertRange{2, 7}});

  std::size_t bytes = 0;
  bool is_fused = false;
  ASSERT_EQ(switchglu_layer_plan(layer.get(), 6, 3, SWITCHGLU_BFLOAT16, &bytes, &is_fused, &error),
            SWITCHGLU_OK);
  EXPECT_TRUE(is_fused);
  for (const bool has_scores : {true, false}) {
    Batch batch = bench::random_batch(small_spec(), 6, 3, DType::kBFloat16);
    if (!has_scores) batch.scores.clear();
    const bench::StagedCall ours(twin, batch, {});
    // The C API reads the variables, and a cap on the instruction set changes the bits.
    const bench::StagedCall theirs(twin, batch, Options::from_environment());
    theirs.run(twin);
    expect_refusal(forward(ours, 1), "workspace");
    ASSERT_EQ(forward(ours, bytes), SWITCHGLU_OK) << error.message;
    EXPECT_EQ(ours.y.read(), theirs.y.read());
  }
}

TEST_P(CApi, TheShorterOptionsOfTheFirstReleaseAreRead) {
  options.gate_up_order = 3;
  options.expert_count = 5;
  expect_refusal(make(), "gate_up_order is 3");
  options.size = sizeof(std::size_t) + 3 * sizeof(char*) + 8 * sizeof(std::int32_t);
  ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
  EXPECT_EQ(switchglu_layer_num_experts(layer.get()), 5);
}

TEST_P(CApi, FusedStacksOfAnotherQuantizerLoadFromTheDevice) {
  // Their rows are gate's, which an interleaved order gives to gate and up in turn.
  GluSpec wide = small_spec();
  wide.gate.rows *= 2;
  const SyntheticGlu source(wide);
  Weights weights;
  for (const auto& [from, to] : {std::pair{"gate", "gate_up"}, {"down", "down"}}) {
    const auto name = [](const char* module, const char* suffix) {
      return std::string("switch_mlp.") + module + "_proj." + suffix;
    };
    weights[name(to, "weight_packed")] = source.weights().at(name(from, "weight"));
    weights[name(to, "weight_scale")] = source.weights().at(name(from, "scales"));
  }
  std::vector<std::int64_t> shapes;
  for (int expert = 0; expert < 8; ++expert) shapes.insert(shapes.end(), {192, 128});
  weights["switch_mlp.down_proj.weight_shape"] = {shapes.data(), DType::kInt64, {8, 2}};
  const char* config = R"({"quant_method": "compressed-tensors",
      "config_groups": {"experts": {"weights": {"num_bits": 4, "group_size": 64}}}})";

  std::vector<Array> copies;
  tensors = tensors_of(weights);
  for (switchglu_tensor& tensor : tensors)
    tensor.data = copies.emplace_back(copy_of(weights.at(tensor.name))).view().data;
  options.device = device.c_str();
  options.tensors_on_device = 1;
  expect_refusal(make(), "weight_shape is missing");
  options.quantization_config = config;
  for (const bool interleaved : {false, true}) {
    options.gate_up_order = interleaved ? SWITCHGLU_INTERLEAVED : SWITCHGLU_GATE_FIRST;
    ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
    expect_like(SwitchGLU::from_weights(
        weights, "switch_mlp",
        {.device = GetParam().device, .quantization_config = config, .interleaved = interleaved}));
  }
}

TEST_P(CApi, SupportIsKnownWithoutWeights) {
  options.device = device.c_str();
  options.quantization_config = R"({"quant_method": "awq", "group_size": 128})";
  const auto supports = [&](std::int64_t intermediate_size) {
    return switchglu_layer_supports(128, 2048, intermediate_size, 8, SWITCHGLU_BFLOAT16, &options,
                                    &error);
  };
  EXPECT_EQ(supports(192), SWITCHGLU_OK) << error.message;
  expect_refusal(supports(176), "rows of 176: expected multiples of 32");
}

TEST_P(CApi, AnUpdateReplacesTheWeightsOrChangesNothing) {
  options.device = device.c_str();
  ASSERT_EQ(make(), SWITCHGLU_OK) << error.message;
  const auto update = [&](const SyntheticGlu& fresh) {
    tensors = tensors_of(fresh.weights());
    return switchglu_layer_update(layer.get(), tensors.data(), tensors.size(), "switch_mlp",
                                  nullptr, &error);
  };
  expect_refusal(update(SyntheticGlu(small_spec(4))), "the update has gate 4 x 128 x 192");
  expect_like(load(synthetic).packed);
  const SyntheticGlu fresh(small_spec(), 1);
  ASSERT_EQ(update(fresh), SWITCHGLU_OK) << error.message;
  expect_like(load(fresh).packed);
  layer.reset();
  expect_refusal(update(fresh), "layer is null");
}

TEST_P(CApi, TheRouterGivesTheSameBits) {
  const Array logits = random_array(DType::kBFloat16, {6, 16});
  const Array bias = random_array(DType::kFloat32, {16});
  const Chosen ours(GetParam().device, 2);
  const Chosen theirs(GetParam().device, 2);
  const auto choose = [&](const switchglu_routing_rule* rule, const float* offsets) {
    return switchglu_route(rule, 6, 16, SWITCHGLU_BFLOAT16, logits.view().data, offsets,
                           data_of<std::int32_t>(ours.indices), data_of<float>(ours.scores),
                           device.c_str(), nullptr, &error);
  };
  switchglu_routing_rule rule{sizeof rule, "sigmoid", 2, 1, 4, 2, 2.5};
  ASSERT_EQ(choose(&rule, data_of<float>(bias)), SWITCHGLU_OK) << error.message;
  route(logits.view(), {2, RoutingRule::Scoring::kSigmoid, true, 4, 2, 2.5F}, bias.view(),
        theirs.routes());
  EXPECT_EQ(ours.read(), theirs.read());

  rule = {sizeof rule, nullptr, 2, 0, 0, 0, 0};
  ASSERT_EQ(choose(&rule, nullptr), SWITCHGLU_OK) << error.message;
  route(logits.view(), {.top_k = 2, .normalize = false}, {}, theirs.routes());
  EXPECT_EQ(ours.read(), theirs.read());

  expect_refusal(choose(&rule, data_of<float>(bias)), "bias");
  expect_refusal(choose(nullptr, nullptr), "rule is null");
  rule.top_k = 17;
  expect_refusal(choose(&rule, nullptr), "top_k is 17");
  rule.size = 0;
  expect_refusal(choose(&rule, nullptr), "rule.size is 0");
}

class CApiBlock : public CApi {
 protected:
  void expect_like(const switchglu_block* block, const MoeBlock& twin) {
    ASSERT_EQ(switchglu_block_top_k(block), twin.rule().top_k);
    EXPECT_EQ(switchglu_block_num_experts(block), twin.num_experts());
    std::size_t bytes = 0;
    bool is_fused = false;
    ASSERT_EQ(switchglu_block_plan(block, 6, SWITCHGLU_BFLOAT16, &bytes, &is_fused, &error),
              SWITCHGLU_OK);
    EXPECT_TRUE(is_fused);
    const Shape rows{6, switchglu_block_hidden_size(block)};
    const Array x = random_array(DType::kBFloat16, rows);
    const Array y(twin.device(), DType::kBFloat16, rows);
    const Array expected(twin.device(), DType::kBFloat16, rows);
    const Array workspace = workspace_of(bytes);
    const auto forward = [&](std::size_t size) {
      return switchglu_block_forward(block, 6, SWITCHGLU_BFLOAT16, x.view().data, data_of<void>(y),
                                     data_of<void>(workspace), size, nullptr, &error);
    };
    expect_refusal(forward(1), "workspace");
    ASSERT_EQ(forward(bytes), SWITCHGLU_OK) << error.message;
    twin.forward(x.view(), expected.mutable_view(), context_of(workspace));
    EXPECT_EQ(y.read(), expected.read());

    const Chosen ours(twin.device(), twin.rule().top_k);
    const Chosen theirs(twin.device(), twin.rule().top_k);
    ASSERT_EQ(switchglu_block_route(
                  block, 6, SWITCHGLU_BFLOAT16, x.view().data, data_of<std::int32_t>(ours.indices),
                  data_of<float>(ours.scores), data_of<void>(workspace), bytes, nullptr, &error),
              SWITCHGLU_OK);
    twin.route(x.view(), theirs.routes(), context_of(workspace));
    EXPECT_EQ(ours.read(), theirs.read());
  }

  switchglu_block* made = nullptr;
};

SWITCHGLU_ON_EACH_DEVICE(CApiBlock);

TEST_P(CApiBlock, ACheckpointGivesTheRule) {
  const std::string folder = SWITCHGLU_TEST_DATA "/models/gpt_oss";
  const char* prefix = "model.layers.0.mlp";
  options.device = device.c_str();
  ASSERT_EQ(switchglu_block_load(folder.c_str(), prefix, nullptr, &options, &made, &error),
            SWITCHGLU_OK);
  const BlockHandle block(made, switchglu_block_free);
  expect_like(block.get(), MoeBlock::load(folder, prefix, {.device = GetParam().device}));

  const switchglu_routing_rule rule{sizeof rule, "tanh", 2, 0, 0, 0, 0};
  expect_refusal(switchglu_block_load(folder.c_str(), prefix, &rule, &options, &made, &error),
                 "tanh");
  EXPECT_EQ(made, nullptr);
  EXPECT_EQ(switchglu_block_top_k(nullptr), 0);
}

TEST_P(CApiBlock, TensorsMakeAndUpdateIt) {
  std::array<SyntheticWeights, 2> versions;
  for (std::uint64_t seed = 0; SyntheticWeights& version : versions) {
    add_glu(version, "experts", small_spec(), seed += 10);
    version.add_projection("gate", {small_spec().gate.format, 1, 8, 192}, seed + 5, false);
  }
  const auto twin_of = [&](const SyntheticWeights& version) {
    return MoeBlock::from_weights(version.weights(), "", {2}, {.device = GetParam().device});
  };
  const switchglu_routing_rule rule{sizeof rule, nullptr, 2, 1, 0, 0, 0};
  options.device = device.c_str();
  tensors = tensors_of(versions[0].weights());
  ASSERT_EQ(switchglu_block_from_weights(tensors.data(), tensors.size(), "", &rule, &options, &made,
                                         &error),
            SWITCHGLU_OK)
      << error.message;
  const BlockHandle block(made, switchglu_block_free);
  expect_like(block.get(), twin_of(versions[0]));
  tensors = tensors_of(versions[1].weights());
  ASSERT_EQ(
      switchglu_block_update(block.get(), tensors.data(), tensors.size(), "", nullptr, &error),
      SWITCHGLU_OK);
  expect_like(block.get(), twin_of(versions[1]));
}

TEST_P(CApi, AnActivationGivesTheSameBits) {
  const Array gate_up = random_array(DType::kFloat16, {3, 20});
  const Array ours(GetParam().device, DType::kFloat16, {3, 10});
  const Array theirs(GetParam().device, DType::kFloat16, {3, 10});
  const auto activate = [&](const char* name, float limit) {
    return switchglu_gated_activation(name, 0, limit, true, 3, 10, SWITCHGLU_FLOAT16,
                                      gate_up.view().data, ours.mutable_view().data, device.c_str(),
                                      nullptr, &error);
  };
  ASSERT_EQ(activate("clipped_swiglu", 2), SWITCHGLU_OK) << error.message;
  clipped_swiglu(gate_up.view(), theirs.mutable_view(), 1.702F, 2, {.interleaved = true});
  EXPECT_EQ(ours.read(), theirs.read());
  expect_refusal(activate("geglu", 2), "swiglu_limit belongs to");
  expect_refusal(activate("relu2", 0), "relu2 is not a gated activation");
  expect_refusal(activate("relu", 0), "unknown activation 'relu'");
  expect_refusal(activate(nullptr, 0), "activation is null");
}

TEST_P(CApi, EachFaultIsNamed) {
  const auto expect_named = [&](auto& field, auto wrong, const char* cause) {
    ASSERT_EQ(make(), SWITCHGLU_OK);
    const auto right = std::exchange(field, wrong);
    expect_refusal(make(), cause);
    EXPECT_EQ(layer, nullptr);
    field = right;
  };
  expect_named(options.size, 0, "options.size is 0");
  expect_named(options.act_bits, 4, "act_bits is 4");
  expect_named(options.quantization_config, "{", "quantization_config");
  expect_named(options.gate_up_order, 3, "gate_up_order is 3");
  expect_named(options.device, "tpu", "tpu");
  expect_named(options.mode, "int4", "int4");
  expect_named(options.bits, 33, "33 bits");
  expect_named(options.group_size, 32, "scales has shape");
  expect_named(options.first_expert, 1, "from 1 up to 1");
  expect_named(tensors[0].name, nullptr, "name is null");
  expect_named(tensors[0].name, tensors[1].name, "given twice");
  expect_named(tensors[0].data, nullptr, "biases is null");
  expect_named(tensors[0].dtype, 10, "dtype is 10");
  expect_named(tensors[0].rank, 5, "has rank 5");
  expect_named(tensors[0].shape[0], -1, "extent -1");
  expect_refusal(switchglu_layer_plan(nullptr, 1, 1, 0, nullptr, nullptr, &error), "layer is null");
  EXPECT_EQ(switchglu_layer_hidden_size(nullptr), 0);
}

TEST(CApiFiles, ACheckpointLoadsOrIsNotFound) {
  const std::string folder = reference_dir() / "models/gpt_oss";
  const char* prefix = "model.layers.0.mlp.experts";
  switchglu_layer* layer = nullptr;
  ASSERT_EQ(switchglu_layer_load(folder.c_str(), prefix, nullptr, &layer, nullptr), SWITCHGLU_OK);
  EXPECT_EQ(switchglu_layer_num_experts(layer), 8);
  switchglu_layer_free(layer);
  const char* gguf = SWITCHGLU_TEST_DATA "/gguf/mixtral.gguf";
  ASSERT_EQ(switchglu_layer_load(gguf, "blk.1", nullptr, &layer, nullptr), SWITCHGLU_OK);
  EXPECT_EQ(switchglu_layer_num_experts(layer), 3);
  switchglu_layer_free(layer);
  EXPECT_EQ(switchglu_layer_load("absent", prefix, nullptr, &layer, nullptr),
            SWITCHGLU_FILE_NOT_FOUND);

  std::string long_prefix;
  while (long_prefix.size() < sizeof(switchglu_error)) long_prefix += "é";
  for (const std::string& wrong : {long_prefix, "a" + long_prefix}) {
    switchglu_error error;
    EXPECT_EQ(switchglu_layer_load(folder.c_str(), wrong.c_str(), nullptr, &layer, &error),
              SWITCHGLU_INVALID_INPUT);
    EXPECT_THAT(error.message, testing::EndsWith("éé"));
  }
}

}  // namespace
}  // namespace switchglu::test
