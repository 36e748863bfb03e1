#include "cpu/operators.h"
#include "cpu/processor.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

/// For 8 experts and top-2, so that 4 tokens make one for each expert.
std::string_view kernel(Isa cap, int tokens, DType dtype, const char* mode = "affine", int bits = 4,
                        bool batch_invariant = false) {
  const MatrixSpec spec{make_format(mode, bits, 0, DType::kBFloat16), 8, 64, 64};
  const ExpertCall call{dtype, {.tokens = tokens, .top_k = 2, .experts = 8}};
  return cpu::choose_kernel(spec, true, call,
                            {.options = {.max_isa = cap}, .batch_invariant = batch_invariant})
      .kernel_name;
}

constexpr DType kBFloat16 = DType::kBFloat16;

TEST(CpuHeuristics, Avx2TakesFixedPointOnlyWhereItIsQuickerAndExactEnough) {
  if (!cpu::has(Isa::kAvx2)) GTEST_SKIP();
  EXPECT_EQ(kernel(Isa::kAvx2, 4, kBFloat16), "fixed_point/avx2");
  EXPECT_EQ(kernel(Isa::kAvx2, 4, kBFloat16, "mxfp4"), "fixed_point/avx2");
  EXPECT_EQ(kernel(Isa::kAvx2, 4, kBFloat16, "affine", 8), "tiled/avx2");
  EXPECT_EQ(kernel(Isa::kAvx2, 5, kBFloat16), "tiled/avx2");
  EXPECT_EQ(kernel(Isa::kAvx2, 4, DType::kFloat32), "tiled/avx2");
  EXPECT_EQ(kernel(Isa::kAvx2, 4, kBFloat16, "affine", 4, true), "tiled/avx2");
}

TEST(CpuHeuristics, VnniAlsoTakesFloat32EightBitsAndPrefill) {
  if (!cpu::has_vnni()) GTEST_SKIP();
  EXPECT_EQ(kernel(Isa::kAvx512, 32, DType::kFloat32, "affine", 8), "fixed_point/avx512");
  EXPECT_EQ(kernel(Isa::kAvx512, 1, kBFloat16, "affine", 3), "tiled/avx512");
  EXPECT_EQ(kernel(Isa::kAvx512, 999, kBFloat16), "fixed_point/avx512");
  EXPECT_EQ(kernel(Isa::kAvx512, 32, kBFloat16, "nvfp4"), "fixed_point/avx512");
  EXPECT_EQ(kernel(Isa::kAvx512, 33, kBFloat16, "nvfp4"), "tiled/avx512");
}

TEST(CpuHeuristics, AmxTakesOnlyBFloat16Prefill) {
  if (!cpu::has(Isa::kAmx)) GTEST_SKIP();
  EXPECT_EQ(kernel(Isa::kAmx, 17, kBFloat16, "affine", 3), "matrix/amx");
  EXPECT_EQ(kernel(Isa::kAmx, 16, kBFloat16), "fixed_point/avx512");
  EXPECT_EQ(kernel(Isa::kAmx, 99, DType::kFloat16), "fixed_point/avx512");
  EXPECT_EQ(kernel(Isa::kAmx, 99, kBFloat16, "affine", 4, true), "tiled/avx512");
}

TEST(CpuHeuristics, ACapThatTheProcessorLacksGivesTheNextBelow) {
  EXPECT_EQ(kernel(Isa::kNeon, 1, kBFloat16),
            cpu::has(Isa::kNeon) ? "tiled/neon" : "tiled/portable");
}

}  // namespace
}  // namespace switchglu::test
