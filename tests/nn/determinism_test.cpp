// What the contract promises about bits.

#include <algorithm>
#include <numeric>
#include <thread>

#include "tests/support/target.h"
#include "tests/support/threads.h"

namespace switchglu::test {
namespace {

using bench::random_batch;
using bench::row_of;

SWITCHGLU_ON_EVERY_TARGET(Determinism);

template <class T>
std::vector<T> rows_of(const std::vector<T>& values, std::int64_t rows,
                       const std::vector<std::int64_t>& picks) {
  std::vector<T> picked;
  for (const std::int64_t row : picks) {
    for (const T& value : row_of(values, rows, row)) picked.push_back(value);
  }
  return picked;
}

Batch tokens_of(const Batch& batch, const std::vector<std::int64_t>& picks) {
  return {batch.dtype,
          std::ssize(picks),
          batch.top_k,
          rows_of(batch.x, batch.tokens, picks),
          rows_of(batch.ids, batch.tokens, picks),
          rows_of(batch.scores, batch.tokens, picks)};
}

GluSpec spec() { return small_spec(8, 512, 192); }

TEST_P(Determinism, TheSameCallGivesTheSameBits) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 16, 80}) {
    const Batch batch = random_batch(small_spec(), tokens, 4, DType::kFloat32);
    const bench::StagedCall call(layer.packed, batch, GetParam().options());
    const std::vector<double> first = run(layer.packed, batch);
    for (int repeat = 0; repeat < 100; ++repeat) {
      call.run(layer.packed);
      ASSERT_TRUE(call.y.read() == first) << tokens << " tokens, repeat " << repeat;
    }
  }
}

TEST_P(Determinism, AnyNumberOfThreadsGivesTheSameBits) {
  const SyntheticGlu synthetic(spec());
  const Layer layer = load(synthetic);
  for (const int tokens : {1, 7, 100}) {
    const Batch batch = random_batch(spec(), tokens, 3, DType::kFloat32);
    const std::vector<double> first = run(layer.packed, batch);
    for (const int threads : {1, 3, 7}) {
      const Threads scope(threads);
      EXPECT_TRUE(run(layer.packed, batch) == first) << threads << " threads";
    }
  }
}

TEST_P(Determinism, ReorderingTokensReordersResults) {
  const SyntheticGlu synthetic(spec());
  const Layer layer = load(synthetic);
  for (const DType dtype : kFloatTypes) {
    for (const int tokens : {2, 23, 131}) {
      const Batch batch = random_batch(spec(), tokens, 3, dtype);
      const std::vector<std::int64_t> order = bench::random_ids(1, tokens, tokens, 5);
      EXPECT_TRUE(run(layer.packed, tokens_of(batch, order)) ==
                  rows_of(run(layer.packed, batch), tokens, order))
          << tokens << " tokens of " << to_string(dtype);
    }
  }
}

// A GPU takes more care over a job in which any token overflows.
TEST_P(Determinism, Float16OverflowInOtherTokensChangesNoBits) {
  GluSpec spec = small_spec(2, 256, 192, DType::kFloat16);
  spec.activation.kind = Activation::Kind::kGeGLU;
  const SyntheticGlu synthetic(spec);
  const Layer layer = load(synthetic);
  for (const int tokens : {12, 100}) {
    Batch batch = random_batch(spec, tokens, 2, DType::kFloat16);
    const std::vector<double> calm = run(layer.packed, batch);
    for (std::int64_t i = 0; i < spec.hidden_size(); ++i) batch.x[i] *= 1024;
    const std::vector<double> y = run(layer.packed, batch);
    EXPECT_FALSE(std::equal(y.begin(), y.begin() + spec.hidden_size(), calm.begin()));
    EXPECT_TRUE(
        std::equal(y.begin() + spec.hidden_size(), y.end(), calm.begin() + spec.hidden_size()));
  }
}

TEST_P(Determinism, BatchInvarianceMakesATokenIndependentOfTheOthers) {
  const SyntheticGlu synthetic(spec());
  const Layer layer = load(synthetic.weights(), {.batch_invariant = true});
  for (const DType dtype : kFloatTypes) {
    const Batch all = random_batch(spec(), 257, 4, dtype);
    expect_right(layer, tokens_of(all, {0}));
    const std::vector<double> alone = run(layer.packed, tokens_of(all, {0}));
    for (const int tokens : {4, 16, 64, 257}) {
      std::vector<std::int64_t> last_to_first(tokens);
      std::iota(last_to_first.rbegin(), last_to_first.rend(), 0);
      const std::vector<double> y = run(layer.packed, tokens_of(all, last_to_first));
      EXPECT_TRUE(rows_of(y, tokens, {tokens - 1}) == alone)
          << "among " << tokens << " tokens of " << to_string(dtype);
    }
  }
}

TEST_P(Determinism, TwoThreadsShareALayer) {
  const SyntheticGlu synthetic(small_spec());
  const Layer layer = load(synthetic);
  const auto work = [&](int tokens) {
    const Batch batch = random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    for (int repeat = 0; repeat < 5; ++repeat) expect_right(layer, batch);
  };
  const std::jthread other(work, 1);
  work(6);
}

}  // namespace
}  // namespace switchglu::test
