// The buffer that a layer keeps its weights in.

#include <gmock/gmock.h>

#include "checkpoint/import.h"
#include "formats/reference.h"
#include "layer/backends.h"
#include "layer/packing.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Packing);

TEST_P(Packing, TheCallerMaySupplyTheBuffer) {
  const SyntheticGlu synthetic(small_spec());
  std::optional<bench::Array> buffer;
  std::weak_ptr<void> lease;
  std::size_t skew = 0;
  const LoadOptions options{.allocate = [&](std::size_t bytes) {
    buffer.emplace(GetParam().device, DType::kUInt8, Shape{static_cast<std::int64_t>(bytes)}, skew);
    std::shared_ptr<void> lent(buffer->mutable_view().data, [](void*) {});
    lease = lent;
    return lent;
  }};
  {
    const Layer layer = load(synthetic.weights(), options);
    expect_right(layer, bench::random_batch(small_spec(), 3, 2, DType::kFloat32));
    EXPECT_TRUE(buffer && buffer->guards_intact() &&
                buffer->view().bytes() == layer.packed.weight_bytes());
    EXPECT_FALSE(lease.expired());
  }
  EXPECT_TRUE(lease.expired());

  skew = 8;
  EXPECT_THAT([&] { load(synthetic.weights(), options); },
              testing::ThrowsMessage<InvalidInput>(testing::HasSubstr("aligned to 64")));
}

TEST_P(Packing, RealShapesGrowByLessThanOneTwentieth) {
  const Backend& backend = backend_for(GetParam().device);
  for (const CodecInfo& codec : codecs()) {
    for (const auto& [hidden, width] : {std::pair{2048, 768}, {2880, 2880}, {2816, 704}}) {
      const int bits = codec.is_scaled() ? codec.bits : 0;
      const Format format =
          make_format(codec.mode, bits, 0, codec.code_type.value_or(DType::kFloat16));
      const MatrixSpec down = make_glu_spec(format, 32, hidden, width, true).down;
      EXPECT_LT(backend.packed_bytes(down), down.experts * down.expert_bytes() * 21 / 20)
          << to_string(format) << ", width " << width;
    }
  }
}

TEST_P(Packing, ScalesMayCoverBlocksOfRows) {
  const GluSpec spec = small_spec(2, 128, 192);
  const SyntheticGlu synthetic(spec);
  StoredProjection stored = import_glu(synthetic.weights(), SyntheticGlu::kPrefix, {}).gate;
  stored.rows_per_scale = 24;
  const Device device = GetParam().device;
  const PackedBuffer packed = pack({&stored}, {.device = device});

  const Batch batch = bench::random_batch(spec, 1, 1, DType::kFloat32);
  const Backend& backend = backend_for(device);
  const Kernel kernel = backend.select(
      stored.spec, {.tokens = 1, .top_k = 1, .path = Path::kGatherQmm, .max_isa = GetParam().isa});
  bench::Array x(device, DType::kFloat32, {spec.hidden()});
  bench::Array ids(device, DType::kInt32, {1});
  const bench::Array y(device, DType::kFloat32, {spec.width()});
  const auto workspace = allocate(device, kernel.workspace_bytes);
  x.write(batch.x);
  ids.write(batch.ids);
  backend.run(packed.matrices.front(),
              {.path = Path::kGatherQmm,
               .kernel = kernel,
               .x = x.view().data,
               .routing = {.ids = {ids.view().data}, .tokens = 1, .top_k = 1, .experts = 2},
               .y = y.mutable_view().data,
               .workspace = workspace.get()});
  const std::vector<double> row(batch.x.begin(), batch.x.end());
  expect_close(y.read(), reference::linear(stored, batch.ids[0], row), DType::kFloat32);
}

}  // namespace
}  // namespace switchglu::test
