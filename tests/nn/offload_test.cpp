// Experts in host memory: the planner, the cache's policy, and the hand-off to the CPU. Without a
// GPU, the CPU runs the device's side too.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <stdexcept>
#include <thread>
#include <vector>

#include "nn/offload/expert_cache.h"
#include "tests/support/target.h"
#include "tests/support/variable.h"

namespace switchglu::test {
namespace {

using nn::MissPath;
using testing::Each;
using testing::ElementsAre;

TEST(OffloadPlanner, APromptTakesTheQuickerSide) {
  const MissCosts server = nn::estimate_miss_costs(link_bandwidth_of(5, 16), 16);
  const MissCosts laptop = nn::estimate_miss_costs(link_bandwidth_of(3, 8), 8);
  const MissCosts one_core = nn::estimate_miss_costs(link_bandwidth_of(5, 16), 1);
  for (const MissCosts& costs : {server, laptop, one_core}) {
    EXPECT_EQ(nn::choose_miss_path(1, 8, 128, costs), MissPath::kSplit);
    EXPECT_EQ(nn::choose_miss_path(kMaxHandoffTokens + 1, 8, 128, costs), MissPath::kPrefetch);
  }
  EXPECT_EQ(nn::choose_miss_path(200, 8, 128, server), MissPath::kPrefetch);
  EXPECT_EQ(nn::choose_miss_path(200, 8, 128, laptop), MissPath::kSplit);
  EXPECT_EQ(nn::choose_miss_path(64, 8, 128, one_core), MissPath::kPrefetch);
  EXPECT_EQ(nn::choose_miss_path(300, 1, 1024, server), MissPath::kOnDemand);
}

TEST(OffloadPlanner, LayersGetEqualSharesOfTheMemory) {
  const std::array<nn::LayerSize, 3> layers{{{8, 100}, {8, 300}, {16, 100}}};
  EXPECT_THAT(nn::divide_slots(layers, 2400, 1), ElementsAre(4, 4, 8));
  EXPECT_THAT(nn::divide_slots(layers, 2699, 1), ElementsAre(5, 4, 9));
  EXPECT_THAT(nn::divide_slots(layers, 99, 1), Each(0));
  EXPECT_THAT(nn::divide_slots(layers, SIZE_MAX, 2), ElementsAre(8, 8, 16));
  EXPECT_THAT(nn::divide_slots(layers, SIZE_MAX, 0.25), ElementsAre(2, 2, 4));
  EXPECT_THAT(nn::divide_slots(layers, SIZE_MAX, 0), Each(0));
}

TEST(OffloadPlanner, OnlyAWholeWindowOfNearlyAllHitsIsSeldomMissing) {
  nn::HitRateWatch watch(64);
  const auto seldom_misses = [&](const CacheCounts& counts) {
    watch.update(counts);
    return watch.seldom_misses();
  };
  EXPECT_FALSE(seldom_misses({63, 0, 0}));
  EXPECT_TRUE(seldom_misses({62, 1, 1}));
  EXPECT_TRUE(seldom_misses({62, 1, 40}));
  EXPECT_FALSE(seldom_misses({100, 1, 40}));
  EXPECT_FALSE(seldom_misses({161, 3, 41}));
  EXPECT_TRUE(seldom_misses({225, 3, 41}));
}

class Offload : public OnEveryTarget {
 protected:
  static Layer offloaded(const SyntheticGlu& weights, int slots, bool batch_invariant = false) {
    LoadOptions options = weights.options();
    options.cached_experts = slots;
    options.batch_invariant = batch_invariant;
    return load(weights.weights(), options);
  }

  static ExpertCacheUsage usage_of(const Layer& layer) {
    return layer.packed.expert_cache().value_or(ExpertCacheUsage{});
  }

  /// Runs one token, and returns how many of its experts were hits, fetched, and on the CPU.
  static std::array<std::int64_t, 3> place(const Layer& layer, std::vector<std::int64_t> ids) {
    Batch batch = bench::random_batch(layer.stored.spec(0), 1, std::ssize(ids), DType::kFloat32);
    batch.ids = std::move(ids);
    const ExpertCacheUsage before = usage_of(layer);
    expect_right(layer, batch);
    const ExpertCacheUsage after = usage_of(layer);
    return {after.hits - before.hits, after.fetched - before.fetched, after.on_cpu - before.on_cpu};
  }
};
SWITCHGLU_ON_EACH_DEVICE(Offload);

TEST_P(Offload, EveryFormatKeepsTheBoundWhereverAnExpertRuns) {
  const Variable cost("SWITCHGLU_FETCH_COST", "100");
  for (std::size_t turn = 0; const Format& format : all_formats()) {
    SCOPED_TRACE(to_string(format));
    const GluSpec spec = make_glu_spec(format, 8, 256, 128, turn % 2 == 0);
    const SyntheticGlu weights(spec);
    const Layer layer = offloaded(weights, 3);
    const DType dtype = kFloatTypes[turn++ % kFloatTypes.size()];
    Batch batch = bench::random_batch(spec, 1, 6, dtype);
    batch.ids = {7, 0, 6, 5, 4, -1};
    expect_right(layer, batch);
    const ExpertCacheUsage usage = usage_of(layer);
    EXPECT_THAT((std::array{usage.hits, usage.fetched, usage.on_cpu}), ElementsAre(1, 2, 2));
  }
}

TEST_P(Offload, BatchInvarianceGivesEveryFormatTheBitsOfAResidentLayer) {
  for (const Format& format : all_formats()) {
    SCOPED_TRACE(to_string(format));
    // The rows of down are longer than a GPU fetches at once, and gate's last tile is not full.
    const std::int64_t width = format.group_size == 0 ? 600 : 128;
    const GluSpec spec = make_glu_spec(format, 4, format.group_size == 0 ? 72 : 2176, width, true);
    const SyntheticGlu weights(spec);
    const Layer layer = offloaded(weights, 1, true);
    LoadOptions options = weights.options();
    options.batch_invariant = true;
    const Layer resident = load(weights.weights(), options);
    const Batch batch = bench::random_batch(spec, 1, 3, DType::kFloat16);
    EXPECT_EQ(run(layer.packed, batch), run(resident.packed, batch));
    EXPECT_EQ(usage_of(layer).on_cpu, 0);
  }
}

TEST_P(Offload, AnyNumberOfTokensAndSlots) {
  const GluSpec spec = small_spec(12);
  const SyntheticGlu weights(spec);
  for (const int slots : {0, 1, 5, 12}) {
    const Layer layer = offloaded(weights, slots);
    for (const int tokens : {0, 1, 3, kMaxHandoffTokens + 1, 2, 9, 1}) {
      SCOPED_TRACE(testing::Message() << slots << " slots, " << tokens << " tokens");
      Batch batch = bench::random_batch(spec, tokens, 3, DType::kBFloat16, tokens);
      if (tokens == 2) batch.scores.clear();
      expect_right(layer, batch);
    }
  }
}

TEST_P(Offload, TheCostsDivideTheMisses) {
  const SyntheticGlu weights(small_spec(16));
  const auto placed = [&](const char* percent) {
    const Variable cost("SWITCHGLU_FETCH_COST", percent);
    return place(offloaded(weights, 0), {0, 1, 2, 3, 4, 5, 6, 7});
  };
  EXPECT_THAT(placed("1"), ElementsAre(0, 8, 0));
  EXPECT_THAT(placed("100"), ElementsAre(0, 4, 4));
  EXPECT_THAT(placed("300"), ElementsAre(0, 2, 6));
  EXPECT_THAT(placed("10000"), ElementsAre(0, 0, 8));
}

TEST_P(Offload, AnExpertThatKeepsComingIsFetchedAndAColdOneEvicted) {
  const Variable cost("SWITCHGLU_FETCH_COST", "200");
  const SyntheticGlu weights(small_spec());
  const Layer layer = offloaded(weights, 3);
  for (int i = 0; i < 4; ++i) EXPECT_THAT(place(layer, {0, 2}), ElementsAre(2, 0, 0));
  for (int i = 0; i < 4; ++i) EXPECT_THAT(place(layer, {5}), ElementsAre(0, 0, 1));
  EXPECT_THAT(place(layer, {5}), ElementsAre(0, 1, 0));
  EXPECT_THAT(place(layer, {0, 2, 5}), ElementsAre(3, 0, 0));
}

TEST_P(Offload, AnExpertInUseIsNeverEvicted) {
  const Variable cost("SWITCHGLU_FETCH_COST", "1");
  const SyntheticGlu weights(small_spec());
  const Layer layer = offloaded(weights, 2);
  EXPECT_THAT(place(layer, {0, 1, 2, 3}), ElementsAre(2, 0, 2));
  EXPECT_THAT(place(layer, {0, 2, 3, 3}), ElementsAre(1, 2, 1));
}

TEST_P(Offload, TheSameCallsGiveTheSameBits) {
  const GluSpec spec = small_spec(16);
  const SyntheticGlu weights(spec);
  const std::array layers{offloaded(weights, 5), offloaded(weights, 5)};
  for (int seed = 0; seed < 30; ++seed) {
    const Batch batch = bench::random_batch(spec, 1 + seed % 3, 4, DType::kBFloat16, seed);
    EXPECT_EQ(run(layers[0].packed, batch), run(layers[1].packed, batch));
  }
  EXPECT_GT(usage_of(layers[0]).fetched, 0);
  EXPECT_GT(usage_of(layers[0]).on_cpu, 0);
}

/// Posts one token of ones to a task that the test controls.
class HandoffTest : public OnEveryTarget, HostTask {
 protected:
  static constexpr int kColumns = 2 * DeferredNorm::kRunColumns;

  /// Returns y, which starts as zeros.
  std::vector<float> exchange(nn::HostChannel& channel, float timeout_seconds,
                              const DeferredNorms& norms = {}) const {
    const Device device = GetParam().device;
    const Backend& backend = backend_for(device);
    backend.prepare_to_fetch(small_spec().gate.format);
    const auto x = upload<float>(device, std::vector<float>(kColumns, 1));
    const auto y = upload<float>(device, std::vector<float>(kColumns));
    // These are an id, its slot, its heat, the number of fetches, and the pair's slot.
    const auto words = upload<std::int32_t>(device, std::array{0, kNoId, 0, 0, 0});
    const auto counts = upload<CacheCounts>(device, std::array{CacheCounts{}});
    std::int32_t* word = words.get();
    channel.listen(true);
    backend.run(PlaceExperts{.routing = {.ids = {word}, .tokens = 1, .top_k = 1, .experts = 1},
                             .layer_experts = 1,
                             .cache = {0, word + 1, nullptr, word + 2, counts.get()},
                             .costs = {},
                             .fetches = {word + 3},
                             .slots = word + 4,
                             .handoff = channel.on_device(),
                             .request = {this, 1, 1},
                             .input = {x.get(), kColumns, norms.input}},
                {});
    backend.run(AddHostResults{channel.on_device(), kColumns, DType::kFloat32, y.get(),
                               norms.output, timeout_seconds},
                {});
    return download<float>(device, y.get(), kColumns);
  }

  std::atomic<bool> fails = false, stalls = false;

 private:
  [[nodiscard]] std::size_t host_workspace_bytes(const ExpertCall& /*call*/,
                                                 const OpContext& /*context*/) const override {
    return 0;
  }
  void run_on_host(const ExpertCall& call, const OpContext& /*context*/) const override {
    stalls.wait(true);
    if (fails) throw std::length_error("the task's own error");
    std::copy_n(static_cast<const float*>(call.x), kColumns, static_cast<float*>(call.y));
  }
};
SWITCHGLU_ON_EACH_DEVICE(HandoffTest);

TEST_P(HandoffTest, AFailureGivesNaNAndItsError) {
  nn::HostChannel channel(GetParam().device, kColumns);
  fails = true;
  EXPECT_THAT(exchange(channel, 60), Each(testing::IsNan()));
  EXPECT_THROW(channel.check(), std::length_error);
  fails = false;
  EXPECT_THAT(exchange(channel, 60), Each(1));
  EXPECT_NO_THROW(channel.check());
}

TEST_P(HandoffTest, TheHostGetsANormalizedRowAndItsResultJoinsTheNextNorm) {
  const Device device = GetParam().device;
  const auto halves = [&](float first, float second) {
    std::vector<float> row(kColumns, second);
    std::fill_n(row.begin(), kColumns / 2, first);
    return row;
  };
  const auto residual = upload<float>(device, halves(1, 7));  // Its RMS is 5.
  const auto squares = upload<float>(device, std::array{16.0F, 784.0F});
  const auto weights = upload<float>(device, halves(5, 10));
  const auto next_weights = upload<float>(device, halves(2, -1));
  const auto x = upload<float>(device, halves(0, 0));
  const DeferredNorm input{residual.get(), kColumns, 1, weights.get(), 0, x.get(), squares.get()};
  DeferredNorm output = input;
  output.y_scale = 0.5;
  output.weights = next_weights.get();

  nn::HostChannel channel(device, kColumns);
  EXPECT_THAT(exchange(channel, 60, {input, output}), Each(0));
  const auto is = [](const auto& values) { return testing::Pointwise(testing::FloatEq(), values); };
  EXPECT_THAT(download<float>(device, residual.get(), kColumns), is(halves(1.5, 14)));
  EXPECT_THAT(download<float>(device, x.get(), kColumns), is(halves(3, -14)));
  EXPECT_THAT(download<float>(device, squares.get(), 2), is(std::array{36.0F, 3136.0F}));
  fails = true;
  exchange(channel, 60, {input, output});
  EXPECT_THAT(download<float>(device, x.get(), kColumns), Each(testing::IsNan()));
}

TEST_P(HandoffTest, AStallEndsTheWaitAndClosesTheMailboxUntilItIsOver) {
  nn::HostChannel channel(GetParam().device, kColumns);
  const auto is_late = testing::ThrowsMessage<DeviceError>(testing::HasSubstr("in time"));
  stalls = true;
  EXPECT_THAT(exchange(channel, 0.01F), Each(testing::IsNan()));
  EXPECT_THAT([&] { channel.check(); }, is_late);
  EXPECT_THAT(exchange(channel, 1e6F), Each(testing::IsNan()));
  stalls = false;
  stalls.notify_all();
  std::vector<float> y;
  while (std::isnan((y = exchange(channel, 60)).front())) std::this_thread::yield();
  EXPECT_THAT(y, Each(1));
  EXPECT_THAT([&] { channel.check(); }, is_late);
  EXPECT_NO_THROW(channel.check());
}

}  // namespace
}  // namespace switchglu::test
