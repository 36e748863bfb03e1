// Weights that are overwritten in place. tests/python has the importers and each refusal.

#include <cstring>

#include "bench/machine.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Updating);

TEST_P(Updating, ACapturedCallAndACopyComputeWithTheNewWeights) {
  for (const int tokens : {1, 16, 200}) {
    const SyntheticGlu fresh(small_spec(), 1);
    SwitchGLU layer = load(SyntheticGlu(small_spec())).packed;
    const SwitchGLU copy = layer;
    const Batch batch = bench::random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    const bench::StagedCall call(layer, batch, GetParam().options());
    expect_on_target(call.plan);
    const bench::Timer replay =
        bench::machine_for(layer.device()).timer([&](void* stream) { call.run(copy, stream); });
    const std::vector<double> expected = run(load(fresh).packed, batch);
    replay();
    EXPECT_TRUE(call.y.read() != expected);
    layer.update(fresh.weights(), SyntheticGlu::kPrefix);
    replay();
    EXPECT_TRUE(call.y.read() == expected);
  }
}

TEST_P(Updating, TheScalesMayNotOutgrowTheRangeThatCallsWerePlannedFor) {
  const GluSpec spec = small_spec(8, 192, 128, DType::kFloat32);
  const SyntheticGlu usual(spec);
  // One group of the first row is far smaller than its neighbour.
  Weights wide = usual.weights();
  std::vector<std::vector<float>> storage;
  for (const char* name : {"switch_mlp.down_proj.scales", "switch_mlp.down_proj.biases"}) {
    TensorView& tensor = wide.at(name);
    std::vector<float>& values = storage.emplace_back(tensor.shape.elements());
    std::memcpy(values.data(), tensor.data, tensor.bytes());
    values[0] *= 0x1p-30F;
    tensor.data = values.data();
  }
  const Batch batch = bench::random_batch(spec, 200, 2, DType::kFloat16);

  Layer narrow = load(usual);
  const std::vector<double> before = run(narrow.packed, batch);
  EXPECT_THAT([&] { narrow.packed.update(wide, SyntheticGlu::kPrefix); },
              refusal("past float16's range"));
  EXPECT_TRUE(run(narrow.packed, batch) == before);

  // The kernels for wide scales are right for any, so such a layer goes back and forth.
  Layer layer = load(wide, {});
  const Descriptor descriptor = layer.packed.descriptor();
  EXPECT_NE(descriptor, narrow.packed.descriptor());
  const SyntheticGlu other(spec, 1);
  layer.packed.update(other.weights(), SyntheticGlu::kPrefix);
  expect_right({layer.packed, load(other).stored}, batch);
  layer.packed.update(wide, SyntheticGlu::kPrefix);
  expect_right(layer, batch);
  EXPECT_EQ(layer.packed.descriptor(), descriptor);
}

}  // namespace
}  // namespace switchglu::test
