// What only C++ can ask of the importer. tests/python has the refusals of files and whole layers.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "checkpoint/import.h"
#include "core/floats.h"
#include "ops/scale_range.h"
#include "switchglu/error.h"
#include "testing/synthetic.h"

namespace switchglu::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr std::string_view kGate = "switch_mlp.gate_proj";
constexpr std::int64_t kHidden = 256;

auto refuses_with(const char* culprit, const char* reason) {
  return testing::ThrowsMessage<InvalidInput>(AllOf(HasSubstr(culprit), HasSubstr(reason)));
}

SyntheticGlu layer_in(std::string_view mode, int bits = 0, int group_size = 0) {
  const Format format = make_format(mode, bits, group_size, DType::kBFloat16);
  return SyntheticGlu(make_glu_spec(format, 2, kHidden, 128));
}

TEST(ImportGlu, SolvesEveryFormatFromItsShapes) {
  for (const CodecInfo& codec : codecs()) {
    if (codec.has_zero_points) continue;
    for (const int group_size : codec.group_sizes) {
      const SyntheticGlu layer = layer_in(codec.mode, codec.bits, group_size);
      // In MLX's layout, FP8 cannot be told from affine weights that have lost their offsets.
      const LoadOptions options = codec.mode == "fp8" ? LoadOptions{.mode = "fp8"} : LoadOptions{};
      const Format format =
          import_glu(layer.weights(), SyntheticGlu::kPrefix, options).spec(0).down.format;
      EXPECT_EQ(format.codec, codec.index) << to_string(format);
      EXPECT_EQ(format.group_size, group_size) << to_string(format);
    }
  }
}

TEST(ImportProjection, NeedsNoHintWhereOneFormatFits) {
  for (const char* mode : {"mxfp4", "mxfp8", "nvfp4", "none"}) {
    const MatrixSpec spec = import_projection(layer_in(mode).weights(), kGate, {}).spec;
    EXPECT_EQ(spec.format.info().mode, mode);
    EXPECT_EQ(spec.columns, kHidden);
  }
}

TEST(ImportProjection, NeedsGroupSizeOrBitsWhereSeveralFit) {
  const SyntheticGlu layer = layer_in("affine", 4, 64);
  const auto columns = [&](const LoadOptions& options) {
    return import_projection(layer.weights(), kGate, options).spec.columns;
  };
  EXPECT_EQ(columns({.group_size = 64}), kHidden);
  EXPECT_EQ(columns({.bits = 4}), kHidden);
  EXPECT_EQ(columns({.group_size = 64, .bits = 8}), kHidden);
  EXPECT_THAT([&] { columns({}); }, refuses_with("gate_proj.weight", "2, 4 or 8 bits"));
}

TEST(ImportProjection, RefusesAFormatForUnquantizedWeights) {
  const SyntheticGlu layer = layer_in("none");
  const auto load = [&](const LoadOptions& options) {
    import_projection(layer.weights(), kGate, options);
  };
  EXPECT_NO_THROW(load({.mode = "none", .group_size = 0, .bits = 0}));
  EXPECT_THAT([&] { load({.bits = 4}); }, refuses_with("gate_proj.weight", "is not quantized"));
}

TEST(ImportProjection, RefusesShapesThatNoFormatFits) {
  const SyntheticGlu layer = layer_in("affine", 4, 64);
  Weights weights = layer.weights();
  const auto load = [&] { import_projection(weights, kGate, {.bits = 4}); };
  EXPECT_NO_THROW(load());
  Shape& shape = weights.at("switch_mlp.gate_proj.weight").shape;
  shape = {shape[0], shape[1], shape[2] - 1};
  EXPECT_THAT(load, refuses_with("gate_proj.weight", "fits no bits and group size"));
}

TEST(ImportProjection, RefusesMemoryThatItCannotRead) {
  const SyntheticGlu layer = layer_in("mxfp4");
  Weights weights = layer.weights();
  TensorView& scales = weights.at("switch_mlp.gate_proj.scales");
  const auto load = [&] { return import_projection(weights, kGate, {}).read(0); };
  EXPECT_NO_THROW(load());
  scales.data = nullptr;
  EXPECT_THAT(load, refuses_with("gate_proj.scales", "null"));
  scales = layer.weights().at("switch_mlp.gate_proj.scales");
  scales.device = Device::cuda();
  EXPECT_THAT(load, refuses_with("gate_proj.scales", "is on cuda:0"));
}

TEST(CheckFinite, AgreesWithDecodingOnEveryCode) {
  for (const DType dtype : {DType::kE4M3, DType::kE8M0, DType::kFloat16, DType::kBFloat16}) {
    const std::uint32_t codes = size_of(dtype) == 1 ? 0x100 : 0x10000;
    std::uint32_t disagreements = 0;
    for (std::uint32_t code = 0; code < codes; ++code) {
      bool is_accepted = true;
      try {
        check_finite("code", {&code, dtype, {1}}, dtype);
      } catch (const InvalidInput&) {
        is_accepted = false;
      }
      if (is_accepted != std::isfinite(read_float(&code, dtype, 0))) ++disagreements;
    }
    EXPECT_EQ(disagreements, 0U) << to_string(dtype);
  }
}

TEST(CheckFinite, FindsOneValueAnywhereInAnUnalignedTensor) {
  constexpr std::int64_t kCount = 10'001;
  for (const std::int64_t index : {0, 4095, 4096, 10'000}) {
    std::vector<std::byte> bytes(1 + kCount * sizeof(float));
    const auto check = [&] {
      check_finite("scales", {&bytes[1], DType::kFloat32, {kCount}}, DType::kFloat32);
    };
    EXPECT_NO_THROW(check());
    std::memcpy(&bytes[1 + index * sizeof(float)], &kInfinityBits, sizeof(float));
    const std::string place = "inf at float32 element " + std::to_string(index) + ":";
    EXPECT_THAT(check, refuses_with("scales", place.c_str()));
  }
}

}  // namespace
}  // namespace switchglu::test
