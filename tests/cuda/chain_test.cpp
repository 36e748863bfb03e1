// How the persistent kernel divides a chain, on made-up cards. This needs no CUDA.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "cuda/chain/params.h"
#include "tests/support/target.h"

namespace switchglu::cuda {
namespace {

constexpr Gpu kHopper{132, 3.35e12, 1.98e9, 227 << 10, true, true};

struct Size {
  int hidden, intermediate, experts, top_k;
};
constexpr Size kQwen{2048, 768, 128, 8};

/// The mixer has as many columns as the residual, and no array exists.
GemvChain chain_of(const Format& format, const Size& size, int tokens) {
  const auto dense = [&](int rows) { return PackedMatrix{{format, 1, rows, size.hidden}}; };
  const GluSpec glu = make_glu_spec(format, size.experts, size.hidden, size.intermediate);
  const DeferredNorm norm{.columns = size.hidden};
  GemvChain chain{.output_projection = {.weights = dense(size.hidden),
                                        .tokens = tokens,
                                        .dtype = DType::kBFloat16,
                                        .norms = {.output = norm}},
                  .router = dense(size.experts),
                  .top_k = {.rule = {.top_k = size.top_k}, .experts = size.experts},
                  .experts = {{glu.gate}, {glu.up}, {glu.down}, glu.activation},
                  .input_count = 1};
  chain.input_projections[0] = {.weights = dense(2 * size.hidden), .norms = {.input = norm}};
  return chain;
}

Format affine() { return make_format("affine", 4, 64, DType::kBFloat16); }

void expect_to_fit(const ChainLaunch& launch, const Gpu& gpu) {
  const auto& [params, grid] = launch;
  EXPECT_LE(grid.shared_bytes + ChainShape::kStaticBytes, gpu.shared_bytes);
  EXPECT_GE(2 * grid.shared_bytes, gpu.shared_bytes) << "two blocks would share an SM";
  for (const ChainGemv& gemv : std::span(params.gemvs, params.gemv_count)) {
    const int items = ceil_div(gemv.tasks, gemv.group_blocks.value) * gemv.task_items.value;
    EXPECT_LE(gemv.x_chunks * ChainShape::kChunkBytes, params.sums_start);
    EXPECT_LE(params.sums_start + items * gemv.task_tokens.value * kTileN * 4, params.stages_start);
    EXPECT_LE(gemv.stage_items.value * gemv.item_k_tiles * gemv.layout.k_tile.bytes,
              params.stage_bytes);
    EXPECT_GE(gemv.splits.value * gemv.item_k_tiles, gemv.task_k_tiles);
  }
}

TEST(GpuChain, EveryFormatFitsTheCard) {
  for (const Format& format : test::all_formats()) {
    for (const Size& size : {Size{256, 128, 3, 1}, kQwen, Size{4096, 1408, 512, 10}}) {
      for (const int tokens : {1, 4, GemvChain::kMaxTokens}) {
        SCOPED_TRACE(testing::Message()
                     << to_string(format) << ", " << size.hidden << ", " << tokens);
        const auto launch = tile_chain(chain_of(format, size, tokens), {}, kHopper);
        ASSERT_TRUE(launch || size.hidden > kQwen.hidden);
        if (launch) expect_to_fit(*launch, kHopper);
      }
    }
  }
}

TEST(GpuChain, ItLeavesTheDeltaRuleRoomOnEachSm) {
  const auto free_bytes = [](bool precedes_delta_rule) {
    GemvChain chain = chain_of(affine(), kQwen, 4);
    chain.precedes_delta_rule = precedes_delta_rule;
    const auto launch = tile_chain(chain, {}, kHopper);
    return launch ? kHopper.shared_bytes - ChainShape::kStaticBytes - launch->grid.shared_bytes
                  : -1;
  };
  EXPECT_THAT(free_bytes(false), testing::AllOf(testing::Ge(0), testing::Lt(1 << 10)));
  EXPECT_GE(free_bytes(true), 27 << 10);
}

TEST(GpuChain, HyperConnectionsRunBetweenTheOtherGemvsOfOneToken) {
  constexpr int kColumns = ChainStreams::kCount * kQwen.hidden;
  float injection = 0;
  const auto with_streams = [&](const Format& format, int tokens) {
    const ChainStreams::LowRank low_rank{{{format, 1, 256 + ChainStreams::kCount, kColumns}},
                                         {{format, 1, kColumns, 256}}};
    GemvChain chain = chain_of(format, kQwen, tokens);
    chain.streams = {&injection, low_rank, low_rank};
    return tile_chain(chain, {}, kHopper);
  };
  for (const Format& format : test::all_formats()) {
    SCOPED_TRACE(to_string(format));
    const auto launch = with_streams(format, 1);
    if (!launch) FAIL();
    expect_to_fit(*launch, kHopper);
    EXPECT_THAT(std::span(launch->params.order, launch->params.gemv_count),
                testing::ElementsAre(0, 5, 6, 1, 2, 3, 7, 8, 4));
  }
  EXPECT_FALSE(with_streams(affine(), 2));
}

TEST(GpuChain, ItLeavesOtherCallsToSeparateLaunches) {
  const GemvChain usual = chain_of(affine(), kQwen, 1);
  ASSERT_TRUE(tile_chain(usual, {}, kHopper));
  EXPECT_FALSE(tile_chain(usual, {}, {108, 2.0e12, 1.41e9, 163 << 10}));
  EXPECT_FALSE(tile_chain(usual, {.batch_invariant = true}, kHopper));
  EXPECT_FALSE(tile_chain(usual, {.options = {.persistent = false}}, kHopper));

  std::vector others(7, usual);
  others[0].output_projection.dtype = DType::kFloat16;
  others[1].experts.gate.spec.column_order = ColumnOrder::kPermuted;
  others[2].experts.activation.kind = Activation::Kind::kRelu2;
  others[3] = chain_of(affine(), {2048, 768, ChainShape::kMaxExperts + 1, 8}, 1);
  others[4] = chain_of(affine(), {4096, 14336, 8, 2}, 1);  // Mixtral's rows outgrow the exchange.
  others[5] = chain_of(affine(), {2880, 2880, 32, 4}, 8);  // Its tokens share many experts.
  others[6].output_projection.tokens = 0;
  for (const GemvChain& other : others) EXPECT_FALSE(tile_chain(other, {}, kHopper));
}

}  // namespace
}  // namespace switchglu::cuda
