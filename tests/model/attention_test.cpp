// A sequence's tokens go through `Rotation` into the cache, and then through `Attention`.

#include "backend/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "../support/target.h"
#include "backend/stream.h"
#include "core/arithmetic.h"
#include "layer/backends.h"
#include "model/step.h"
#include "tests/support/threads.h"

namespace switchglu::test {
namespace {

struct Case {
  Heads heads;
  int length;
  int window = 1 << 20;
  bool has_sinks = false;
};

constexpr float kScale = 0.03F;

class Attending : public OnEveryTarget {
 protected:
  /// Random queries, keys and values, and a cache full of NaN whose pages are out of order.
  class Sequence {
   public:
    Sequence(const Case& sizes, DType dtype)
        : sizes_(sizes),
          heads_(sizes.heads),
          pitch_((heads_.queries + 2 * heads_.keys) * heads_.size),
          pages_(ceil_div(sizes.length, kPageTokens)),
          inputs_(random_array(dtype, {sizes.length, pitch_})),
          sinks_(random_array(DType::kFloat32, {heads_.queries})),
          cache_(GetParam().device, dtype,
                 {std::ssize(pages_), 2, heads_.keys, kPageTokens, heads_.size}) {
      std::iota(pages_.rbegin(), pages_.rend(), 0);
    }

    /// The results for `count` tokens from `first`. The cache has those before.
    [[nodiscard]] std::vector<double> run(int first, int count, bool batch_invariant) const {
      const Device device = GetParam().device;
      const DType dtype = inputs_.view().dtype;
      const std::vector<int> ids(count);
      const model::Piece piece{ids, first, pages_, {}};
      const model::StepSize size = model::StepSize::of({&piece, 1});
      std::vector<std::byte> bytes(model::Step(nullptr, size).bytes);
      model::Step(bytes.data(), size).fill({&piece, 1});
      const bench::Array arrays = copy_of({bytes.data(), DType::kUInt8, {std::ssize(bytes)}});
      const model::Step step(arrays.mutable_view().data, size);
      const std::vector<Rotation::Turn> still(
          static_cast<std::size_t>(sizes_.length) * heads_.size / 2, {1, 0});
      const bench::Array turns = copy_of({still.data(), DType::kFloat32, {2 * std::ssize(still)}});
      const bench::Array queries(device, dtype, {count, heads_.queries, heads_.size});
      const bench::Array y(device, dtype, {count, heads_.queries, heads_.size});

      const auto part = [&](int head) {
        const auto* data = static_cast<const std::byte*>(inputs_.view().data);
        return Rotation::Part{data + size_of(dtype) * (first * pitch_ + head * heads_.size),
                              pitch_};
      };
      const Cache cache{heads_, dtype, cache_.mutable_view().data};
      const Backend& backend = backend_for(device);
      const bench::Array workspace = workspace_of(backend.workspace_bytes(Attention{cache}));
      const std::unique_ptr<Stream> stream = backend.make_stream();
      backend.run(
          Rotation{.cache = cache,
                   .parts = {part(0), part(heads_.queries), part(heads_.queries + heads_.keys)},
                   .turns = static_cast<const Rotation::Turn*>(turns.view().data),
                   .count = count,
                   .tokens = step.tokens,
                   .queries = queries.mutable_view().data,
                   .stream = stream->handle()});
      backend.run(Attention{
          .cache = cache,
          .window = sizes_.window,
          .scale = kScale,
          .sinks = sizes_.has_sinks ? static_cast<const float*>(sinks_.view().data) : nullptr,
          .count = size.stretches,
          .singles = size.singles,
          .stretches = step.stretches,
          .pages = step.lists,
          .queries = queries.view().data,
          .y = y.mutable_view().data,
          .batch_invariant = batch_invariant,
          .max_isa = GetParam().isa,
          .workspace = workspace.mutable_view().data,
          .stream = stream->handle()});
      stream->wait();
      EXPECT_TRUE(cache_.guards_intact() && workspace.guards_intact() && y.guards_intact());
      return y.read();
    }

    /// For one token, in float64.
    [[nodiscard]] std::vector<double> expected(int token) const {
      const auto head_at = [&](int position, int head) {
        return &values_[position * pitch_ + head * heads_.size];
      };
      std::vector<double> y;
      for (int head = 0; head < heads_.queries; ++head) {
        const int key = heads_.queries + head / heads_.group();
        std::vector<double> sums(heads_.size);
        double total = sizes_.has_sinks ? std::exp(sink_values_[head]) : 0;
        for (int seen = std::max(token - sizes_.window + 1, 0); seen <= token; ++seen) {
          const double* query = head_at(token, head);
          const double weight = std::exp(
              kScale * std::inner_product(query, query + heads_.size, head_at(seen, key), 0.0));
          total += weight;
          const double* value = head_at(seen, key + heads_.keys);
          for (double& sum : sums) sum += weight * *value++;
        }
        for (const double sum : sums) y.push_back(sum / total);
      }
      return y;
    }

   private:
    Case sizes_;
    Heads heads_;
    int pitch_;
    std::vector<int> pages_;
    bench::Array inputs_, sinks_, cache_;
    std::vector<double> values_ = inputs_.read(), sink_values_ = sinks_.read();
  };
};
SWITCHGLU_ON_ALL_HARDWARE(Attending);

TEST_P(Attending, MatchesFloat64InChunksAndInSingleTokens) {
  for (const Case& sizes :
       {Case{{8, 1, 128}, 200}, Case{{3, 3, 16}, 131, 64, true}, Case{{6, 2, 80}, 140, 5},
        Case{{18, 1, 64}, 70, 1, true}, Case{{2, 1, 48}, 2300, 2200, true}}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", heads of " << sizes.heads.size);
      const Sequence sequence(sizes, dtype);
      int first = 0;
      for (const int count : {1, 62, 1, 1, sizes.length - 66, 1}) {
        const std::vector<double> y = sequence.run(first, count, false);
        const std::size_t row = y.size() / count;
        for (const int token : {0, count / 2, count - 1}) {
          expect_close(std::span(y).subspan(token * row, row), sequence.expected(first + token),
                       dtype);
        }
        first += count;
      }
    }
  }
}

TEST_P(Attending, AnyNumberOfThreadsGivesTheSameBits) {
  const Sequence sequence({{12, 2, 64}, 200, 170, true}, DType::kFloat32);
  std::ignore = sequence.run(0, 199, false);
  const std::vector<double> first = sequence.run(199, 1, false);
  for (const int threads : {1, 5, 16}) {
    const Threads scope(threads);
    EXPECT_TRUE(sequence.run(199, 1, false) == first) << threads << " threads";
  }
}

TEST_P(Attending, BatchInvariantBitsDoNotDependOnTheChunks) {
  for (const DType dtype : kFloatTypes) {
    const Sequence sequence({{6, 2, 64}, 200, 90, true}, dtype);
    std::vector<double> in_chunks;
    for (int first = 0; const int count : {1, 30, 1, 97, 1, 69, 1}) {
      const std::vector<double> y = sequence.run(first, count, true);
      in_chunks.insert(in_chunks.end(), y.begin(), y.end());
      first += count;
    }
    EXPECT_TRUE(in_chunks == sequence.run(0, 200, true)) << to_string(dtype);
  }
}

}  // namespace
}  // namespace switchglu::test
