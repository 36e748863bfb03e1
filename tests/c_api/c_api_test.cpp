// The C API gives the C++ API's bits, and turns each of its exceptions into a status.

#include <memory>

#include "switchglu/c_api.h"
#include "switchglu/gated.h"
#include "tests/support/reference_data.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::Array;
using testing::HasSubstr;
using Handle = std::unique_ptr<switchglu_layer, decltype(&switchglu_layer_free)>;

std::vector<switchglu_tensor> tensors_of(const SyntheticGlu& synthetic) {
  std::vector<switchglu_tensor> tensors;
  for (const auto& [name, view] : synthetic.weights()) {
    const int dtype = view.dtype == DType::kUInt32 ? SWITCHGLU_UINT32 : SWITCHGLU_BFLOAT16;
    tensors.push_back({name.c_str(), view.data, dtype, view.shape.rank(), {}});
    std::ranges::copy(view.shape, tensors.back().shape);
  }
  return tensors;
}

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

  void expect_refusal(switchglu_status status, const char* cause) const {
    EXPECT_EQ(status, SWITCHGLU_INVALID_INPUT);
    EXPECT_THAT(error.message, HasSubstr(cause));
  }

  const SyntheticGlu synthetic{small_spec()};
  const std::string device = to_string(GetParam().device);
  std::vector<switchglu_tensor> tensors = tensors_of(synthetic);
  switchglu_load_options options = defaults();
  Handle layer{nullptr, switchglu_layer_free};
  switchglu_error error{};
};

SWITCHGLU_ON_EACH_DEVICE(CApi);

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
  expect_named(options.device, "tpu", "tpu");
  expect_named(options.mode, "int4", "int4");
  expect_named(options.bits, 33, "33 bits");
  expect_named(options.group_size, 32, "scales has shape");
  expect_named(options.first_expert, 1, "from 1 up to 1");
  expect_named(tensors[0].name, nullptr, "name is null");
  expect_named(tensors[0].name, tensors[1].name, "given twice");
  expect_named(tensors[0].data, nullptr, "biases is null");
  expect_named(tensors[0].dtype, 9, "dtype is 9");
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
