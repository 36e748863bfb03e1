#pragma once

// Runs one test on every device, instruction set and path.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <vector>

#include "bench/staged_call.h"
#include "core/floats.h"
#include "switchglu/switch_glu.h"
#include "testing/synthetic.h"

namespace switchglu::test {

using bench::Batch;

struct Target {
  Device device;
  Isa isa = Isa::kPortable;  ///< on the CPU
  Path path = Path::kFused;
  bool wgmma = true;  ///< on a GPU

  [[nodiscard]] bool is_available() const;
  [[nodiscard]] Options options() const;
};

/// Prints a name such as "avx2_fused", "cuda_gather_qmm" or "cuda_mma_fused".
std::ostream& operator<<(std::ostream& out, const Target& target);

std::vector<Target> all_targets();
/// One for each device and instruction set.
std::vector<Target> targets_on(Path path);

/// A layer on a target, beside the stored weights that the float64 reference reads.
struct Layer {
  SwitchGLU packed;
  StoredGlu stored;
};

class OnEveryTarget : public testing::TestWithParam<Target> {
 protected:
  /// Skips a target that this machine lacks, unless SWITCHGLU_REQUIRE lists it ("cuda,avx512").
  void SetUp() override;

  static Layer load(const Weights& weights, LoadOptions options);
  static Layer load(const SyntheticGlu& synthetic) {
    return load(synthetic.weights(), synthetic.options());
  }

  /// Values in [-4, 4), on the target's device.
  static bench::Array random_array(DType dtype, const Shape& shape, std::size_t skew = 0);
  /// A copy, on the target's device, of a tensor in host memory.
  static bench::Array copy_of(const TensorView& tensor, std::size_t skew = 0);
  static bench::Array workspace_of(std::size_t bytes);

  /// Checks that the plan has the target's path and instruction set.
  static void expect_on_target(const Plan& plan);

  /// The layer's result, from NaN-filled and guarded buffers, with the path asserted.
  static std::vector<double> run(const SwitchGLU& layer, const Batch& batch,
                                 const bench::Staging& staging = {});

  /// Runs the batch and holds every token to the contract's bound.
  static void expect_right(const Layer& layer, const Batch& batch,
                           const bench::Staging& staging = {});
};

/// Fails unless `actual` is within the contract's bound for `dtype`.
void expect_close(std::span<const double> actual, std::span<const double> expected, DType dtype);

inline Context context_of(const bench::Array& workspace) {
  return {workspace.mutable_view().data, workspace.view().bytes()};
}

/// Matches a function that throws `InvalidInput` with `text` in its message.
inline auto refusal(const char* text) {
  return testing::ThrowsMessage<InvalidInput>(testing::HasSubstr(text));
}

/// Every codec with every group size. Scale and offset types take turns.
std::vector<Format> all_formats();

/// Affine, 4 bits.
GluSpec small_spec(std::int64_t experts = 8, std::int64_t hidden = 192, std::int64_t width = 128,
                   DType scales = DType::kBFloat16);

}  // namespace switchglu::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define SWITCHGLU_ON_EVERY_TARGET(Suite)                                               \
  using Suite = OnEveryTarget;                                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(switchglu::test::all_targets()), \
                           testing::PrintToStringParamName())
/// For what has only one path.
#define SWITCHGLU_ON_ALL_HARDWARE(Suite)                                                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(switchglu::test::targets_on(Path::kFused)), \
                           testing::PrintToStringParamName())
/// For what no instruction set changes.
#define SWITCHGLU_ON_EACH_DEVICE(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Target{}, Target{Device::cuda()}), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
