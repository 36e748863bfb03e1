#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/random.h"
#include "ops/backend.h"
#include "ops/log_probs.h"
#include "ops/penalties.h"
#include "ops/sample.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

class Sampler : public OnEveryTarget {
 protected:
  /// Draws `count` times from the same logits, each with other noise.
  static std::vector<int> draw(const std::vector<float>& logits, SamplingParams params, int count) {
    std::vector<float> rows;
    std::vector<SamplingParams> draws;
    for (int row = 0; row < count; ++row) {
      rows.insert(rows.end(), logits.begin(), logits.end());
      params.noise = Random(7, row).bits();
      draws.push_back(params);
    }
    const bench::Array on_device = copy_of({rows.data(), DType::kFloat32, {std::ssize(rows)}});
    const bench::Array settings =
        copy_of({draws.data(), DType::kUInt8, {count * std::int64_t{sizeof(SamplingParams)}}});
    const bench::Array tokens(GetParam().device, DType::kInt32, {count});
    backend_for(GetParam().device)
        .run(Sample{count, static_cast<int>(logits.size()),
                    static_cast<const float*>(on_device.view().data),
                    static_cast<const SamplingParams*>(settings.view().data),
                    static_cast<int*>(tokens.mutable_view().data)},
             {});
    const std::vector<std::int64_t> drawn = tokens.read_ints();
    return {drawn.begin(), drawn.end()};
  }
};
SWITCHGLU_ON_EACH_DEVICE(Sampler);

/// By sorting, in float64.
std::vector<double> probabilities(const std::vector<float>& logits, const SamplingParams& params) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int token) { return logits[token]; });
  if (params.top_k > 0) order.resize(std::min<std::size_t>(params.top_k, order.size()));
  const auto weight = [&](int token) {
    return std::exp(double{logits[token] - logits[order[0]]} / params.temperature);
  };
  double total = 0;
  for (const int token : order) total += weight(token);

  std::vector<double> kept(logits.size());
  double so_far = 0;
  for (const int token : order) {
    if (so_far >= params.top_p * total || weight(token) < params.min_p) break;
    so_far += kept[token] = weight(token);
  }
  for (double& probability : kept) probability /= so_far;
  return kept;
}

TEST_P(Sampler, FollowsTheFilteredDistribution) {
  constexpr int kDraws = 3000;
  Random random(1);
  std::vector<float> logits(1100);
  std::ranges::generate(logits, [&] { return 3 * random.normal(); });
  for (const SamplingParams& params :
       {SamplingParams{1}, SamplingParams{0.4F}, SamplingParams{2, 7}, SamplingParams{1, 0, 0.6F},
        SamplingParams{3, 20, 0.5F}, SamplingParams{1.5F, 0, 1, 0.2F},
        SamplingParams{1, 5000, 0.9F, 0.05F}, SamplingParams{100, 3}}) {
    SCOPED_TRACE(testing::Message()
                 << params.temperature << " " << params.top_k << " " << params.top_p);
    std::vector<int> counts(logits.size());
    for (const int token : draw(logits, params, kDraws)) ++counts.at(token);
    const std::vector<double> expected = probabilities(logits, params);
    for (std::size_t token = 0; token < logits.size(); ++token) {
      const double mean = kDraws * expected[token];
      ASSERT_NEAR(counts[token], mean, mean == 0 ? 0 : 4.5 * std::sqrt(mean) + 2) << token;
    }
  }
}

TEST_P(Sampler, PenaltiesAndMasksChangeOnlyTheirRowsTokens) {
  constexpr int kVocabulary = 3000;
  Random random(2);
  std::vector<float> logits(std::size_t{3} * kVocabulary);
  std::ranges::generate(logits, [&] { return random.normal(); });
  // Row 0 penalizes tokens 0 to 2499 and masks 7 and 2999, row 1 has nothing, and row 2 masks 2998.
  std::vector<int> tokens(2500);
  std::iota(tokens.begin(), tokens.end(), 0);
  tokens.insert(tokens.end(), {7, 2999});
  // Row 2 also adds 1.5 to token 4, and allows only the even tokens.
  tokens.insert(tokens.end(), {4, static_cast<int>(bits_of(1.5F)), 2998});
  tokens.resize(tokens.size() + ceil_div(kVocabulary, 32), 0x55555555);
  const std::vector<Penalties::Row> rows{
      {0, 2500, 0, 2, 0, 1.3F}, {}, {2502, 0, 1, 1, ceil_div(kVocabulary, 32), 2}};
  std::vector<float> expected = logits;
  for (float& logit : std::span(expected).first(2500))
    logit = logit < 0 ? logit * 1.3F : logit / 1.3F;
  expected[7] = expected[2999] = expected[3 * kVocabulary - 2] = -INFINITY;
  expected[2 * kVocabulary + 4] += 1.5F;
  for (int odd = 2 * kVocabulary + 1; odd < 3 * kVocabulary; odd += 2) expected[odd] = -INFINITY;

  const bench::Array changed = copy_of({logits.data(), DType::kFloat32, {std::ssize(logits)}});
  const bench::Array lists = copy_of({tokens.data(), DType::kInt32, {std::ssize(tokens)}});
  const bench::Array settings =
      copy_of({rows.data(), DType::kUInt8, {3 * std::int64_t{sizeof(Penalties::Row)}}});
  backend_for(GetParam().device)
      .run(Penalties{3, kVocabulary, static_cast<float*>(changed.mutable_view().data),
                     static_cast<const Penalties::Row*>(settings.view().data),
                     static_cast<const int*>(lists.view().data)},
           {});
  EXPECT_EQ(changed.read(), std::vector<double>(expected.begin(), expected.end()));
}

TEST_P(Sampler, LogProbabilitiesMatchFloat64) {
  constexpr int kVocabulary = 151936;
  Random random(3);
  std::vector<float> logits(kVocabulary);
  std::ranges::generate(logits, [&] { return 4 * random.normal(); });
  logits[9000] = logits[9000 + 1024] = logits[12] = 19;  // Ties go by the lower token.
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  std::vector<int> order(kVocabulary);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int token) { return logits[token]; });

  const Device device = GetParam().device;
  const auto on_device = upload<float>(device, logits);
  const LogProbs::Row row{LogProbs::kMaxTop, 77};
  const auto rows = upload<LogProbs::Row>(device, {&row, 1});
  const auto results = upload<LogProbs::Result>(device, std::vector<LogProbs::Result>(1));
  backend_for(device).run(LogProbs{.count = 1,
                                   .vocabulary = kVocabulary,
                                   .logits = on_device.get(),
                                   .rows = rows.get(),
                                   .results = results.get()},
                          {});
  const LogProbs::Result result = download<LogProbs::Result>(device, results.get(), 1).front();
  EXPECT_NEAR(result.log_prob, logits[77] - std::log(total), 1e-5);
  for (int rank = 0; rank < LogProbs::kMaxTop; ++rank) {
    EXPECT_EQ(result.top_tokens[rank], order[rank]);
    EXPECT_NEAR(result.top_log_probs[rank], logits[order[rank]] - std::log(total), 1e-5);
  }
}

TEST_P(Sampler, TiesGoToTheFirstOrStayTogether) {
  std::vector<float> logits(40000, -INFINITY);
  logits[39999] = logits[17000] = logits[20000] = -3;
  logits[5] = -3.001F;
  EXPECT_THAT(draw(logits, {}, 2), testing::Each(17000));
  const std::vector<int> drawn = draw(logits, {1, 2}, 60);
  EXPECT_EQ(std::set(drawn.begin(), drawn.end()), (std::set{17000, 20000, 39999}));
}

/// On Hopper, several blocks share each of a few rows.
TEST_P(Sampler, AFewRowsOfALargeVocabularyDrawAsManyDo) {
  Random random(3);
  std::vector<float> logits(300001);
  for (float& logit : logits) logit = 2 * random.normal();
  logits.back() = 11;
  for (const SamplingParams& params :
       std::vector<SamplingParams>{{}, {1}, {50}, {1, 40}, {1, 0, 0.5F}}) {
    std::vector<int> many = draw(logits, params, 20);
    many.resize(6);
    EXPECT_EQ(draw(logits, params, 6), many);
  }
  EXPECT_THAT(draw(logits, {}, 1), testing::Each(300000));
  logits[290000] = NAN;
  EXPECT_THAT(draw(logits, {}, 1), testing::Each(Sample::kNoToken));
}

TEST_P(Sampler, GivesNoTokenForLogitsThatAreNotFinite) {
  EXPECT_THAT(draw({1, -INFINITY, 3e38F}, {1}, 2), testing::Each(2));
  for (const float bad : {NAN, INFINITY}) {
    EXPECT_THAT(draw({1, bad, 2}, {}, 1), testing::Each(Sample::kNoToken));
    EXPECT_THAT(draw({1, bad, 2}, {1}, 1), testing::Each(Sample::kNoToken));
  }
  EXPECT_THAT(draw({-INFINITY}, {1}, 1), testing::Each(Sample::kNoToken));
}

}  // namespace
}  // namespace switchglu::test
