// A call with one thing wrong is refused, and the message says which.

#include <gmock/gmock.h>

#include <functional>

#include "switchglu/model.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Arguments {
  TensorView x, ids, scores;
  MutableTensorView y;
  Context context;
};

template <class Void>
Void* off_by_one_byte(Void* pointer) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(pointer) + 1;
}

TEST(Arguments, EachFaultIsNamed) {
  const SyntheticGlu synthetic(small_spec());
  const auto layer = SwitchGLU::from_weights(synthetic.weights(), SyntheticGlu::kPrefix);
  Batch batch = bench::random_batch(small_spec(), 6, 2, DType::kFloat32);
  const bench::StagedCall call(layer, batch, {});
  const auto forward = [&](const std::function<void(Arguments&)>& change) {
    const bench::Array scores(Device::cpu(), DType::kFloat32, {6, 2});
    Arguments a{call.x.view(), call.ids.view(), scores.view(), call.y.mutable_view(),
                Context{call.workspace.mutable_view().data, call.plan.workspace_bytes}};
    change(a);
    layer.forward(a.x, a.ids, a.scores, a.y, a.context, {});
  };

  EXPECT_NO_THROW(forward([](Arguments&) {}));
  EXPECT_NO_THROW(forward([](Arguments& a) {
    a.x.shape = a.y.shape = {3, 1, 2, 192};
    a.ids.shape = a.scores.shape = {3, 1, 2, 2};
  }));

  const std::pair<const char*, void (*)(Arguments&)> faults[] = {
      {"x has shape [6, 191]: expected [6, 192]", [](Arguments& a) { a.x.shape = {6, 191}; }},
      {"x has shape [5, 192]", [](Arguments& a) { a.x.shape = {5, 192}; }},
      {"x has shape [6, 2, 192]", [](Arguments& a) { a.x.shape = {6, 2, 192}; }},
      {"x is int32", [](Arguments& a) { a.x.dtype = a.y.dtype = DType::kInt32; }},
      {"x is on cuda:0", [](Arguments& a) { a.x.device = Device::cuda(); }},
      {"x has elements, but its data is null", [](Arguments& a) { a.x.data = nullptr; }},
      {"x is not aligned", [](Arguments& a) { a.x.data = off_by_one_byte(a.x.data); }},
      {"indices has shape []", [](Arguments& a) { a.ids.shape = {}; }},
      {"indices is float32", [](Arguments& a) { a.ids.dtype = DType::kFloat32; }},
      {"scores has shape [6, 1]", [](Arguments& a) { a.scores.shape = {6, 1}; }},
      {"scores is int32", [](Arguments& a) { a.scores.dtype = DType::kInt32; }},
      {"y has shape [3, 192]", [](Arguments& a) { a.y.shape = {3, 192}; }},
      {"y is float16", [](Arguments& a) { a.y.dtype = DType::kFloat16; }},
      {"y overlaps x", [](Arguments& a) { a.x.data = a.y.data; }},
      {"the plan needs", [](Arguments& a) { --a.context.workspace_bytes; }},
      {"the workspace has 0 bytes", [](Arguments& a) { a.context.workspace = nullptr; }},
      {"the workspace is not aligned",
       [](Arguments& a) { a.context.workspace = off_by_one_byte(a.context.workspace); }},
  };
  for (const auto& fault : faults) {
    EXPECT_THAT([&] { forward(fault.second); },
                ThrowsMessage<InvalidInput>(HasSubstr(fault.first)));
  }
}

TEST(Arguments, AModelIsQuantizedOnceAndWithoutAGlobalScale) {
  const auto load = [](const std::optional<Quantization>& how) {
    return Model::load(SWITCHGLU_TEST_DATA "/models/gpt_oss", {.quantization = how});
  };
  EXPECT_EQ(load({}).family(), "gpt_oss");
  EXPECT_THAT([&] { load({{.mode = "nvfp4"}}); }, refusal("already quantized"));
  EXPECT_THAT([&] { load({{.mode = "nvfp4", .global_scale = 1}}); }, refusal("give none"));
}

TEST(Arguments, AMissingDeviceIsRefused) {
  const SyntheticGlu synthetic(small_spec());
  const auto load = [&](const char* device) {
    return SwitchGLU::from_weights(synthetic.weights(), SyntheticGlu::kPrefix,
                                   {.device = Device::parse(device)});
  };
  EXPECT_EQ(load("cpu").device(), Device::cpu());
  EXPECT_THAT([&] { load("cuda:99"); }, ThrowsMessage<InvalidInput>(HasSubstr("not available")));
  for (const char* unknown : {"gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_THAT([&] { load(unknown); }, ThrowsMessage<InvalidInput>(HasSubstr("unknown device")));
  }
}

TEST(Arguments, AShapeCannotOverflow) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 27;
  EXPECT_EQ(Shape({kHuge, kHuge}).elements(), kHuge * kHuge);
  EXPECT_THROW(Shape({kHuge, 0, kHuge, kHuge}), InvalidInput);
  EXPECT_THROW(Shape({2, -1}), InvalidInput);
  EXPECT_THROW(Shape({1, 1, 1, 1, 1, 1, 1, 1, 1}), InvalidInput);
}

}  // namespace
}  // namespace switchglu::test
