#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include "../support/target.h"
#include "../support/variable.h"
#include "bench/random_model.h"
#include "core/random.h"
#include "switchglu/batcher.h"

namespace switchglu::test {
namespace {

using Finish = Batcher::Finish;
using Results = std::map<Batcher::Id, std::vector<int>>;

class Batching : public OnEveryTarget {
 protected:
  static Model load(DType dtype, bool batch_invariant = true) {
    const Format format = make_format("affine", 4, 64, DType::kBFloat16);
    return bench::random_model(
        R"({"model_type": "qwen3_moe", "hidden_size": 128, "vocab_size": 301,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8,
        "num_experts_per_tok": 8, "moe_intermediate_size": 64, "max_position_embeddings": 5000})",
        {format, format},
        {.device = GetParam().device, .dtype = dtype, .batch_invariant = batch_invariant});
  }

  /// Hot, so that the least change of the logits soon changes a token.
  static Generation request(int length, int max_tokens) {
    Random random(length);
    Generation generation{std::vector<int>(length), max_tokens, {.temperature = 3, .seed = length}};
    for (int& id : generation.prompt) id = static_cast<int>(random.below(301));
    return generation;
  }

  static Results finish(Batcher& batcher) {
    Results results;
    while (batcher.waiting() + batcher.running() > 0) {
      for (const auto& [id, token, how] : batcher.step()) results[id].push_back(token);
    }
    return results;
  }
};
SWITCHGLU_ON_EACH_DEVICE(Batching);

TEST_P(Batching, ASequenceGetsTheSameTokensInAnyCompany) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Model model = load(dtype);
    const std::vector requests{request(1, 150),  request(63, 70), request(700, 3),
                               request(64, 200), request(65, 1),  request(130, 140)};
    // In the smallest cache, sequences have to give way.
    for (const BatcherLimits limits :
         {BatcherLimits{4096, 8}, BatcherLimits{4096, 2}, BatcherLimits{704, 8}}) {
      Batcher batcher(model, limits);
      for (const Generation& generation : requests) batcher.submit(generation);
      const Results results = finish(batcher);
      ASSERT_EQ(results.size(), requests.size());
      for (const auto& [id, tokens] : results) {
        EXPECT_EQ(tokens.size(), requests[id].max_tokens);
        EXPECT_EQ(tokens, model.generate(requests[id])) << id;
      }
    }
  }
}

TEST_P(Batching, APenaltyStaysWithItsSequenceInABatchAndThroughPreemption) {
  const Model model = load(DType::kFloat32);
  const std::vector plain{request(5, 130), request(60, 100), request(61, 20), request(70, 90)};
  std::vector requests = plain;
  requests[1].sampling.repetition_penalty = 50;
  requests[3].sampling.repetition_penalty = 0.3F;
  // The smaller cache preempts. Steps of one size run both with penalties and without.
  for (const BatcherLimits limits : {BatcherLimits{4096, 2}, BatcherLimits{320, 4}}) {
    Batcher batcher(model, limits);
    for (const Generation& generation : requests) batcher.submit(generation);
    const Results results = finish(batcher);
    ASSERT_EQ(results.size(), requests.size());
    for (const auto& [id, tokens] : results) {
      EXPECT_EQ(tokens, model.generate(requests[id])) << id;
      EXPECT_EQ(tokens == model.generate(plain[id]), id % 2 == 0) << id;
    }
  }
}

TEST_P(Batching, ThreadsThatSpinGiveTheTokensOfThoseThatSleep) {
  const Model model = load(DType::kFloat32, false);
  const auto tokens_under = [&](const char* policy) {
    const Variable variable("OMP_WAIT_POLICY", policy);
    return model.generate(request(150, 8));
  };
  EXPECT_EQ(tokens_under("active"), tokens_under("passive"));
}

TEST_P(Batching, TheYoungestGivesWayWhenTheCacheIsFull) {
  const Model model = load(DType::kFloat32);
  Batcher batcher(model, {256, 2});
  batcher.submit(request(60, 150));
  batcher.submit(request(61, 150));
  Results results;
  while (batcher.waiting() == 0 || results.empty()) {
    for (const auto& [id, token, how] : batcher.step()) results[id].push_back(token);
  }
  EXPECT_EQ(results[1].size(), 68);
  for (const auto& [id, rest] : finish(batcher))
    results[id].insert(results[id].end(), rest.begin(), rest.end());
  EXPECT_EQ(results[0], model.generate(request(60, 150)));
  EXPECT_EQ(results[1], model.generate(request(61, 150)));
}

TEST_P(Batching, AShortPromptPassesALongOneWithoutStarvingIt) {
  Batcher batcher(load(DType::kFloat32), {32768, 64});
  const Batcher::Id longest = batcher.submit(request(4900, 1));
  bool has_ended = false;
  for (int step = 0; step < 40 && !has_ended; ++step) {
    const Batcher::Id shortest = batcher.submit(request(5, 1));
    for (int i = 0; i < 2; ++i) batcher.submit(request(200, 1));
    std::set<Batcher::Id> ended;
    for (const Batcher::Output& output : batcher.step()) ended.insert(output.id);
    EXPECT_TRUE(ended.contains(shortest));
    has_ended = ended.contains(longest);
  }
  EXPECT_TRUE(has_ended);
}

TEST_P(Batching, APromptThatLacksPagesIsPassedOnlySoOften) {
  Batcher batcher(load(DType::kFloat32), {1024, 3});
  batcher.submit(request(300, 100));
  batcher.submit(request(900, 1));
  for (int i = 0; i < 5; ++i) batcher.submit(request(5, 1));
  for (int step = 0; step < 10; ++step) (void)batcher.step();
  EXPECT_EQ(batcher.waiting(), 1 + 5 - 3);
  (void)finish(batcher);
  EXPECT_EQ(batcher.cache_usage(), 0);
}

TEST_P(Batching, ACachedPrefixAndAMaskGiveTheTokensOfAFreshSequence) {
  const Model model = load(DType::kFloat32);
  Batcher batcher(model, {.cache_tokens = 512, .sequences = 2, .caches_prefixes = true});
  Generation generation = request(150, 20);
  for (const int cached : {0, 128}) {
    const Batcher::Id id = batcher.submit(generation);
    std::vector<int> tokens{batcher.step().at(0).token};
    EXPECT_EQ(batcher.details().empty() ? 0 : batcher.details()[0].cached_tokens, cached);
    std::ranges::copy(finish(batcher).at(id), std::back_inserter(tokens));
    EXPECT_EQ(tokens, model.generate(generation));
  }

  generation.allowed = {0, 0, 0, 0, 0, 0, 0, 0, 0, 1 << 12};
  const Batcher::Id id = batcher.submit(generation);
  EXPECT_EQ(batcher.step().at(0).token, 300);
  batcher.allow(id, std::vector<std::uint32_t>{2, 0, 0, 0, 0, 0, 0, 0, 0, 0});
  EXPECT_EQ(batcher.step().at(0).token, 1);
  EXPECT_THAT([&] { batcher.allow(id, {}); }, refusal("0 words: expected 10"));
  generation.log_probs = 1;
  EXPECT_THAT([&] { batcher.submit(generation); }, refusal("has_log_probs"));
}

TEST_P(Batching, QuickKernelsAgreeWithTheInvariantOnesOnALongPrompt) {
  const std::vector<int> prompt = request(4200, 1).prompt;
  const auto logits = [&](DType dtype, bool batch_invariant) {
    const std::vector<float> floats = load(dtype, batch_invariant).logits(prompt);
    return std::vector<double>(floats.begin(), floats.end());
  };
  const std::vector<double> expected = logits(DType::kFloat32, true);
  for (const DType dtype : kFloatTypes) expect_close(logits(dtype, false), expected, dtype);
}

TEST_P(Batching, ManyDecodeTogetherWithoutInvariance) {
  const Model model = load(DType::kFloat32, false);
  Batcher batcher(model, {{}, 120});
  for (int length = 1; length <= 120; ++length) batcher.submit(request(length, 12));
  const Results results = finish(batcher);
  for (const int length : {1, 60, 120})
    EXPECT_EQ(results.at(length - 1), model.generate(request(length, 12)));
}

TEST_P(Batching, CancellingFreesTheSlotAndTheCache) {
  Batcher batcher(load(DType::kFloat32), {128, 1});
  const Batcher::Id first = batcher.submit(request(100, 20));
  const Batcher::Id second = batcher.submit(request(100, 20));
  const Batcher::Id third = batcher.submit(request(127, 20));
  EXPECT_EQ(batcher.step().at(0).id, first);
  EXPECT_EQ(batcher.step().at(0).id, first);
  for (const Batcher::Id id : {first, second, Batcher::Id{99}}) batcher.cancel(id);
  EXPECT_EQ(batcher.running(), 0);
  EXPECT_EQ(batcher.waiting(), 1);
  const Batcher::Output output = batcher.step().at(0);
  EXPECT_EQ(output.id, third);
  EXPECT_EQ(output.finish, Finish::kLength);
  EXPECT_TRUE(batcher.step().empty());
  EXPECT_THAT([&] { batcher.submit(request(128, 1)); }, refusal("room for at most 127"));
}

}  // namespace
}  // namespace switchglu::test
