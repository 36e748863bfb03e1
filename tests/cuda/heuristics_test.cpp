// The GPU's cost model and shared-memory budgets, on made-up cards. This needs no CUDA.

#include <gtest/gtest.h>

#include "cuda/gemm/heuristics.h"
#include "tests/support/target.h"

namespace switchglu::cuda {
namespace {

struct Card {
  const char* name;
  Gpu gpu;
};

std::ostream& operator<<(std::ostream& out, const Card& card) { return out << card.name; }

constexpr Gpu kHopper{132, 3.35e12, 1.98e9, 227 << 10, true, true};
constexpr std::array kCards{Card{"hopper", kHopper},
                            Card{"ampere", {108, 2.0e12, 1.41e9, 163 << 10}},
                            Card{"ada", {128, 1.0e12, 2.52e9, 99 << 10}},
                            Card{"laptop", {20, 0.19e12, 1.5e9, 99 << 10}},
                            Card{"consumer_blackwell", {170, 1.8e12, 2.4e9, 99 << 10, true}},
                            Card{"one_sm", {1, 0.05e12, 1e9, 99 << 10}}};

GluSpec qwen() {
  return make_glu_spec(make_format("affine", 4, 64, DType::kBFloat16), 128, 2048, 768);
}

ExpertCall call_of(const GluSpec& spec, int tokens, int top_k, DType dtype) {
  return {dtype, {.tokens = tokens, .top_k = top_k, .experts = static_cast<int>(spec.experts())}};
}

CallPlan plan_of(const GluSpec& spec, const ExpertCall& call, const Gpu& gpu,
                 const OpContext& context = {}) {
  return choose_kernel(std::array{spec.gate, spec.up, spec.down}, call, context, gpu);
}

/// Calls `visit(spec, dtype)` for every format, at the sizes of small, usual and huge layers.
template <class Visit>
void for_each_layer(const Visit& visit) {
  for (const Format& format : test::all_formats()) {
    for (const auto& [experts, hidden, intermediate] :
         {std::array{3, 128, 128}, {128, 2048, 768}, {8, 4096, 14336}, {4096, 16384, 128}}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
        SCOPED_TRACE(testing::Message() << to_string(format) << ", hidden size " << hidden << ", "
                                        << to_string(dtype));
        visit(make_glu_spec(format, experts, hidden, intermediate, true), dtype);
      }
    }
  }
}

/// Whether the card can launch `grid` for a kernel with so much static shared memory.
bool can_launch(const Grid& grid, int static_bytes, const Gpu& gpu) {
  const auto [blocks, threads, dynamic_bytes, cluster_blocks] = grid;
  return std::min({blocks.x, blocks.y, blocks.z, threads.x, threads.y, threads.z}) >= 1 &&
         std::max(blocks.y, blocks.z) <= 65535 && threads.x * threads.y * threads.z <= 1024 &&
         dynamic_bytes + static_bytes <= gpu.shared_bytes;
}

using GpuHeuristics = testing::TestWithParam<Card>;
INSTANTIATE_TEST_SUITE_P(, GpuHeuristics, testing::ValuesIn(kCards),
                         testing::PrintToStringParamName());

TEST_P(GpuHeuristics, TheKernelsFollowEachOtherAsTheTokensGrow) {
  const Gpu& gpu = GetParam().gpu;
  std::vector<std::string_view> kernels;
  for (int tokens = 1; tokens <= 4096; ++tokens) {
    const auto name =
        plan_of(qwen(), call_of(qwen(), tokens, 8, DType::kBFloat16), gpu).kernel_name;
    if (kernels.empty() || kernels.back() != name) kernels.push_back(name);
  }
  EXPECT_THAT(kernels,
              testing::ElementsAre("latency", "stream", gpu.has_wgmma ? "prefill" : "prefill/mma"));
}

TEST_P(GpuHeuristics, OnlyHopperQuantizesActivationsAndOnlyInPrefill) {
  const auto kernel = [](int tokens) {
    return plan_of(qwen(), call_of(qwen(), tokens, 8, DType::kBFloat16), GetParam().gpu,
                   {.quantizes_activations = true})
        .kernel_name;
  };
  EXPECT_EQ(kernel(64), "stream");
  EXPECT_EQ(kernel(4096), GetParam().gpu.has_wgmma ? "prefill/fp8" : "prefill/mma");
}

TEST_P(GpuHeuristics, TheUsualFormatsAllHaveAPrefillKernel) {
  for (const Format& format :
       {make_format("affine", 4, 32, DType::kFloat16),
        make_format("affine", 8, 64, DType::kFloat16), make_format("fp8", 8, 128, DType::kFloat32),
        make_format("nvfp4", 0, 0, DType::kFloat16), make_format("none", 0, 0, DType::kBFloat16)}) {
    const GluSpec spec = make_glu_spec(format, 128, 2048, 768);
    EXPECT_TRUE(plan_of(spec, call_of(spec, 4096, 8, DType::kBFloat16), GetParam().gpu)
                    .kernel_name.starts_with("prefill"))
        << to_string(format);
  }
}

TEST_P(GpuHeuristics, BatchInvarianceKeepsOneKernel) {
  for (const int tokens : {1, 16, 4096}) {
    const ExpertCall call = call_of(qwen(), tokens, 8, DType::kBFloat16);
    EXPECT_EQ(plan_of(qwen(), call, GetParam().gpu, {.batch_invariant = true}).kernel_name,
              "stream");
  }
}

TEST_P(GpuHeuristics, EveryLaunchOfTheExpertsFitsTheCard) {
  constexpr std::array kStaticBytes{GemvShape::kStaticBytes, GroupedMmaShape::kStaticBytes,
                                    PrefillMmaShape::kStaticBytes, GroupedWgmmaShape::kStaticBytes,
                                    GroupedWgmmaShape::kStaticBytes};
  const Gpu& gpu = GetParam().gpu;
  for_each_layer([&](const GluSpec& spec, DType dtype) {
    for (const auto& [tokens, top_k] :
         {std::pair{1, 1}, {1, 8}, {1, 16}, {1, 32}, {3, 8}, {40, 2}, {4096, 4}, {4096, 8}}) {
      const ExpertCall call = call_of(spec, tokens, top_k, dtype);
      const CallPlan plan = plan_of(spec, call, gpu, {.quantizes_activations = top_k == 4});
      const auto kernel = static_cast<GemmKernel>(plan.kernel);
      const bool is_gemv = kernel == GemmKernel::kGemv;
      for (const auto& [matrix, epilogue] :
           {std::pair{spec.gate, Epilogue::kActivate},
            {spec.gate, Epilogue::kStoreFloat32},
            {spec.down, Epilogue::kStore},
            {spec.down, is_gemv ? Epilogue::kScaleAndSum : Epilogue::kScaleFloat32}}) {
        const GemmParams gemm{
            .layout = Layout(matrix), .routing = call.routing, .epilogue = epilogue};
        const auto [tiling, grid] = tile(kernel, gemm, matrix.format, dtype, gpu);
        // A grouped GEMM's producer fills one stage while the consumers read another.
        ASSERT_TRUE(tiling.stages >= (is_gemv ? 1 : 2) &&
                    can_launch(grid, kStaticBytes.at(plan.kernel), gpu))
            << plan.kernel_name << " for " << tokens << " tokens and top-" << top_k << " has "
            << tiling.stages << " stages in " << grid.shared_bytes << " bytes";
      }
    }
  });
}

TEST_P(GpuHeuristics, EveryDenseOrUnpackedLaunchFitsTheCard) {
  const Gpu& gpu = GetParam().gpu;
  for_each_layer([&](const GluSpec& spec, DType dtype) {
    for (const int tokens : {1, 8, 9, 96, kMaxChunkPairs}) {
      const SkinnyLaunch skinny = tile_skinny(Layout(spec.gate), tokens, dtype, gpu);
      ASSERT_TRUE(skinny.tiling.stages >= 1 && can_launch(skinny.grid, 0, gpu))
          << tokens << " tokens";
      if (!spec.gate.format.info().has_unpacked_ops) continue;
      const UnpackedLaunch unpacked = tile_unpacked(spec.gate, tokens, dtype, gpu);
      ASSERT_TRUE(can_launch(unpacked.grid, UnpackedShape::kStaticBytes, gpu)) << tokens << " rows";
    }
  });
}

TEST(GpuCostModel, ABatchStreamsAHeadAndNotARouter) {
  const auto kernel_for = [](int rows, int tokens) {
    const Gemm gemm{.weights = {{qwen().gate.format, 1, rows, 2048}},
                    .tokens = tokens,
                    .dtype = DType::kBFloat16,
                    .y_type = DType::kFloat32};
    return choose_dense_kernel(gemm, false, kHopper);
  };
  EXPECT_EQ(kernel_for(151'936, 1), DenseKernel::kAsExperts);
  EXPECT_EQ(kernel_for(151'936, 2), DenseKernel::kStream);
  EXPECT_EQ(kernel_for(151'936, 32), DenseKernel::kStream);
  EXPECT_EQ(kernel_for(151'937, 32), DenseKernel::kSkinny);
  EXPECT_EQ(kernel_for(128, 32), DenseKernel::kSkinny);
}

TEST(GpuCostModel, SlowArithmeticMakesSortingPaySooner) {
  const auto first_sorted = [](const Gpu& gpu) {
    int tokens = 1;
    while (plan_of(qwen(), call_of(qwen(), tokens, 8, DType::kBFloat16), gpu).kernel_name ==
           "latency")
      ++tokens;
    return tokens;
  };
  Gpu slow = kHopper;
  slow.clock /= 16;
  EXPECT_LT(first_sorted(slow), first_sorted(kHopper));
}

TEST(GpuCostModel, ACardWithTooLittleSharedMemoryFailsTheBudget) {
  const GemmParams gemm{.layout = Layout(qwen().gate),
                        .routing = {.tokens = 64, .top_k = 8, .experts = 128}};
  const Gpu tiny{1, 1e11, 1e9, 8 << 10};
  const Grid grid =
      tile(GemmKernel::kGroupedMma, gemm, qwen().gate.format, DType::kBFloat16, tiny).grid;
  EXPECT_FALSE(can_launch(grid, GroupedMmaShape::kStaticBytes, tiny));
}

}  // namespace
}  // namespace switchglu::cuda
