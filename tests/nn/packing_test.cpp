// The buffer that a layer keeps its weights in.

#include <gmock/gmock.h>

#include "nn/packing.h"
#include "ops/backend.h"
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

TEST_P(Packing, RelocatedWeightsMustBeAligned) {
  const SwitchGLU layer = load(SyntheticGlu(small_spec())).packed;
  const bench::Array copy = workspace_of(layer.weight_bytes());
  const auto* start = static_cast<const std::byte*>(copy.view().data);
  EXPECT_EQ(layer.relocated(start).weight_bytes(), layer.weight_bytes());
  EXPECT_THAT([&] { return layer.relocated(start + 8); }, refusal("aligned to 16"));
  EXPECT_THAT([&] { return layer.relocated(nullptr); }, refusal("aligned to 16"));
}

TEST_P(Packing, RealShapesGrowByLessThanOneTwentieth) {
  const Backend& backend = backend_for(GetParam().device);
  for (const CodecInfo& codec : codecs()) {
    for (const auto& [hidden, width] : {std::pair{2048, 768}, {2880, 2880}, {2816, 704}}) {
      const int bits = codec.is_scaled() ? codec.bits : 0;
      const Format format =
          make_format(codec.mode, bits, 0, codec.code_type.value_or(DType::kFloat16));
      if (codec.has_super_blocks() && width % format.group_size != 0) continue;
      const MatrixSpec down = make_glu_spec(format, 32, hidden, width, true).down;
      EXPECT_LT(backend.packed_bytes(down), down.expert_bytes() * 21 / 20)
          << to_string(format) << ", width " << width;
    }
  }
}

TEST_P(Packing, ZeroPointsKeepTheirStoredSize) {
  for (const int group_size : {32, 64, 128}) {
    for (const bool is_symmetric : {false, true}) {
      const Format format =
          with_zero_points(make_format("affine", 4, group_size, DType::kFloat16), is_symmetric)
              .value_or(Format{});
      const MatrixSpec gate = make_glu_spec(format, 1, 2048, 768).gate;
      const double stored = 2048 * 768 * (4 + (is_symmetric ? 16.0 : 20.0) / group_size) / 8;
      EXPECT_LT(backend_for(GetParam().device).packed_bytes(gate), 1.01 * stored)
          << to_string(format);
    }
  }
}

}  // namespace
}  // namespace switchglu::test
