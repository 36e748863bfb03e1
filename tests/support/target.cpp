#include "tests/support/target.h"

#include <cstdlib>
#include <string_view>

#include "checkpoint/import.h"
#include "cpu/cpu_backend.h"
#include "formats/reference.h"

namespace switchglu::test {
namespace {

std::string_view hardware_of(const Target& target) {
  return target.device.kind == Device::Kind::kCuda ? "cuda" : to_string(target.isa);
}

}  // namespace

bool Target::is_available() const {
  return device.kind == Device::Kind::kCuda ? cuda_device_count() > 0 : isa <= cpu::best_isa();
}

Options Target::options() const { return {.fused = path == Path::kFused, .max_isa = isa}; }

std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << hardware_of(target) << '_' << to_string(target.path);
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const Path path : {Path::kFused, Path::kGatherQmm}) {
    for (const Isa isa : {Isa::kPortable, Isa::kAvx2, Isa::kAvx512}) {
      targets.push_back({Device::cpu(), isa, path});
    }
    targets.push_back({.device = Device::cuda(), .path = path});
  }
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

void OnEveryTarget::expect_on_target(const Plan& plan) {
  EXPECT_EQ(to_string(plan.path), to_string(GetParam().path)) << plan.reason;
  if (GetParam().device.kind == Device::Kind::kCpu) {
    EXPECT_TRUE(plan.kernel.ends_with(to_string(GetParam().isa))) << plan.kernel;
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
  for (std::int64_t token = 0; token < batch.tokens && !HasFailure(); ++token) {
    SCOPED_TRACE(testing::Message() << "token " << token << " of " << batch.tokens << ", top-"
                                    << batch.top_k << (batch.scores.empty() ? ", no scores" : ""));
    expect_close(bench::row_of(y, batch.tokens, token),
                 bench::expected_token(layer.stored, batch, token), batch.dtype);
  }
}

void expect_close(std::span<const double> actual, std::span<const double> expected, DType dtype) {
  EXPECT_LE(reference::relative_error(actual, expected), reference::error_bound(dtype))
      << "in " << to_string(dtype);
}

GluSpec small_spec(std::int64_t experts, std::int64_t hidden, std::int64_t width, DType scales) {
  const int group_size = hidden % 64 == 0 && width % 64 == 0 ? 64 : 32;
  return make_glu_spec(make_format("affine", 4, group_size, scales), experts, hidden, width);
}

}  // namespace switchglu::test
