#include "tests/support/target.h"

#include <cstdlib>
#include <string_view>

#include "checkpoint/import.h"
#include "core/random.h"
#include "cpu/processor.h"
#include "testing/reference.h"

namespace switchglu::test {
namespace {

std::string_view hardware_of(const Target& target) {
  return target.device.kind == Device::Kind::kCuda ? "cuda" : to_string(target.isa);
}

}  // namespace

bool Target::is_available() const {
  return device.kind == Device::Kind::kCuda ? cuda_device_count() > 0 : cpu::has(isa);
}

Options Target::options() const {
  return {.fused = path == Path::kFused, .max_isa = isa, .wgmma = wgmma};
}

std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << hardware_of(target) << (target.wgmma ? "_" : "_mma_") << to_string(target.path);
}

std::vector<Target> targets_on(Path path) {
  std::vector<Target> targets;
  for (const Isa isa : {Isa::kPortable, Isa::kNeon, Isa::kAvx2, Isa::kAvx512, Isa::kAmx}) {
    targets.push_back({Device::cpu(), isa, path});
  }
  targets.push_back({.device = Device::cuda(), .path = path});
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = targets_on(Path::kFused);
  for (const Target& target : targets_on(Path::kGatherQmm)) targets.push_back(target);
  targets.push_back({.device = Device::cuda(), .wgmma = false});
  return targets;
}

void OnEveryTarget::SetUp() {
  if (GetParam().is_available()) return;
  const std::string_view hardware = hardware_of(GetParam());
  const char* required = std::getenv("SWITCHGLU_REQUIRE");
  if (required != nullptr && std::string_view(required).find(hardware) != std::string_view::npos) {
    FAIL() << hardware << " is required, but not available";
  }
  GTEST_SKIP();
}

Layer OnEveryTarget::load(const Weights& weights, LoadOptions options) {
  options.device = GetParam().device;
  return {SwitchGLU::from_weights(weights, SyntheticGlu::kPrefix, options),
          import_glu(weights, SyntheticGlu::kPrefix, options)};
}

bench::Array OnEveryTarget::random_array(DType dtype, const Shape& shape, std::size_t skew) {
  Random random(shape.elements());
  std::vector<float> values(shape.elements());
  for (float& value : values) value = random.uniform(-4, 4);
  bench::Array array(GetParam().device, dtype, shape, skew);
  array.write(values);
  return array;
}

bench::Array OnEveryTarget::copy_of(const TensorView& tensor, std::size_t skew) {
  bench::Array array(GetParam().device, tensor.dtype, tensor.shape, skew);
  array.write_bytes(tensor.data);
  return array;
}

bench::Array OnEveryTarget::workspace_of(std::size_t bytes) {
  return {GetParam().device, DType::kUInt8, {static_cast<std::int64_t>(bytes)}};
}

void OnEveryTarget::expect_on_target(const Plan& plan) {
  EXPECT_EQ(to_string(plan.path), to_string(GetParam().path)) << plan.reason;
  if (GetParam().device.kind == Device::Kind::kCpu) {
    const bool may_use_vectors = GetParam().isa == Isa::kAmx;
    EXPECT_TRUE(plan.kernel.ends_with(to_string(GetParam().isa)) ||
                (may_use_vectors && plan.kernel.ends_with("avx512")))
        << plan.kernel;
  }
}

std::vector<double> OnEveryTarget::run(const SwitchGLU& layer, const Batch& batch,
                                       const bench::Staging& staging) {
  const bench::StagedCall call(layer, batch, GetParam().options(), staging);
  expect_on_target(call.plan);
  call.run(layer);
  EXPECT_TRUE(call.y.guards_intact());
  EXPECT_TRUE(call.workspace.guards_intact());
  return call.y.read();
}

void OnEveryTarget::expect_right(const Layer& layer, const Batch& batch,
                                 const bench::Staging& staging) {
  const std::vector<double> y = run(layer.packed, batch, staging);
  const std::vector<double> expected = bench::expected_result(layer.stored, batch);
  for (std::int64_t token = 0; token < batch.tokens && !HasFailure(); ++token) {
    SCOPED_TRACE(testing::Message() << "token " << token << " of " << batch.tokens << ", top-"
                                    << batch.top_k << (batch.scores.empty() ? ", no scores" : ""));
    expect_close(bench::row_of(y, batch.tokens, token),
                 bench::row_of(expected, batch.tokens, token), batch.dtype);
  }
}

void expect_close(std::span<const double> actual, std::span<const double> expected, DType dtype) {
  EXPECT_LE(reference::relative_error(actual, expected), reference::error_bound(dtype))
      << "in " << to_string(dtype);
}

std::vector<Format> all_formats() {
  std::vector<Format> formats;
  for (const CodecInfo& codec : codecs()) {
    if (!codec.is_scaled()) formats.push_back({.codec = codec.index});
    for (const int group_size : codec.group_sizes) {
      const auto type = [&](std::size_t turn) {
        return codec.scale_types[turn % codec.scale_types.size()];
      };
      const std::size_t turn = formats.size();
      formats.push_back({codec.index, group_size, type(turn + turn / 3),
                         codec.has_offsets ? type(turn) : DType::kFloat32});
      if (codec.has_zero_points) {
        formats.back().offset_type = DType::kUInt8;
        formats.back().scale_type = type(turn);
        formats.back().is_symmetric = group_size == 32;
      }
    }
  }
  return formats;
}

GluSpec small_spec(std::int64_t experts, std::int64_t hidden, std::int64_t width, DType scales) {
  const int group_size = hidden % 64 == 0 && width % 64 == 0 ? 64 : 32;
  return make_glu_spec(make_format("affine", 4, group_size, scales), experts, hidden, width);
}

}  // namespace switchglu::test
