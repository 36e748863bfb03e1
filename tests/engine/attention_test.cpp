// A sequence's tokens go through `RopeAppend` into the cache, and then through `Attention`.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "core/common.h"
#include "ops/backend.h"
#include "ops/rope.h"
#include "tests/support/target.h"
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

class PagedAttention : public OnEveryTarget {
 protected:
  /// Random queries, keys and values, and a cache full of NaN whose pages are out of order.
  class Sequence {
   public:
    Sequence(const Case& sizes, DType dtype)
        : sizes_(sizes),
          heads_(sizes.heads),
          stride_((heads_.num_heads + 2 * heads_.num_kv_heads) * heads_.head_dim),
          pages_(ceil_div(sizes.length, kPageTokens)),
          inputs_(random_array(dtype, {sizes.length, stride_})),
          sinks_(random_array(DType::kFloat32, {heads_.num_heads})),
          cache_(GetParam().device, dtype,
                 {std::ssize(pages_), 2, heads_.num_kv_heads, kPageTokens, heads_.head_dim}) {
      std::iota(pages_.rbegin(), pages_.rend(), 0);
    }

    /// The results for `count` tokens from `first`. The cache has those before.
    [[nodiscard]] std::vector<double> run(int first, int count, bool batch_invariant) const {
      const Device device = GetParam().device;
      const DType dtype = inputs_.view().dtype;
      std::vector<RopeAppend::Token> tokens;
      std::vector<QueryTile> tiles;
      for (int token = 0; token < count; ++token) {
        const int position = first + token;
        tokens.push_back({position, pages_[position / kPageTokens]});
        if (token % kPageTokens == 0)
          tiles.push_back({token, std::min(count - token, kPageTokens), position, 0});
      }
      const auto device_tokens = upload<RopeAppend::Token>(device, tokens);
      const auto device_tiles = upload<QueryTile>(device, tiles);
      const auto page_table = upload<int>(device, pages_);

      const bench::Array queries(device, dtype, {count, heads_.num_heads, heads_.head_dim});
      const bench::Array y(device, dtype, {count, heads_.num_heads, heads_.head_dim});

      const auto part = [&](int head) {
        const auto* data = static_cast<const std::byte*>(inputs_.view().data);
        return RopeAppend::Part{
            {data + size_of(dtype) * (first * stride_ + head * heads_.head_dim), stride_}};
      };
      const KvCache cache{heads_, dtype, cache_.mutable_view().data};
      const Backend& backend = backend_for(device);
      const Attention sized{cache};
      const bench::Array workspace = workspace_of(backend.workspace_bytes(&sized));
      const std::unique_ptr<Stream> stream = backend.make_stream();
      const OpContext context{stream->handle(), workspace.mutable_view().data, GetParam().options(),
                              batch_invariant};
      const RopeAppend append{
          .cache = cache,
          .parts = {part(0), part(heads_.num_heads), part(heads_.num_heads + heads_.num_kv_heads)},
          .rotary = {.distance = heads_.head_dim / 2},
          .count = count,
          .tokens = device_tokens.get(),
          .queries = queries.mutable_view().data};
      ShortTiles short_tiles;
      if (count <= ShortTiles::kMaxTokens) short_tiles.add(count, first + count);
      backend.run(
          Attention{
              .cache = cache,
              .window = sizes_.window,
              .scale = kScale,
              .sinks = sizes_.has_sinks ? static_cast<const float*>(sinks_.view().data) : nullptr,
              .tile_count = static_cast<int>(tiles.size()),
              .decode_tokens = count == 1 ? 1 : 0,
              .tiles = device_tiles.get(),
              .pages = page_table.get(),
              .queries = queries.view().data,
              .y = y.mutable_view().data,
              .short_tiles = short_tiles,
              .append = &append},
          context);
      stream->synchronize();
      EXPECT_TRUE(cache_.guards_intact() && workspace.guards_intact() && y.guards_intact());
      return y.read();
    }

    /// For one token, in float64.
    [[nodiscard]] std::vector<double> expected(int token) const {
      const auto head_at = [&](int position, int head) {
        return &values_[position * stride_ + head * heads_.head_dim];
      };
      std::vector<double> y;
      for (int head = 0; head < heads_.num_heads; ++head) {
        const int key = heads_.num_heads + head / heads_.group();
        std::vector<double> sums(heads_.head_dim);
        double total = sizes_.has_sinks ? std::exp(sink_values_[head]) : 0;
        for (int seen = std::max(token - sizes_.window + 1, 0); seen <= token; ++seen) {
          const double* query = head_at(token, head);
          const double weight = std::exp(
              kScale * std::inner_product(query, query + heads_.head_dim, head_at(seen, key), 0.0));
          total += weight;
          const double* value = head_at(seen, key + heads_.num_kv_heads);
          for (double& sum : sums) sum += weight * *value++;
        }
        for (const double sum : sums) y.push_back(sum / total);
      }
      return y;
    }

   private:
    Case sizes_;
    Heads heads_;
    int stride_;
    std::vector<int> pages_;
    bench::Array inputs_, sinks_, cache_;
    std::vector<double> values_ = inputs_.read(), sink_values_ = sinks_.read();
  };
};
SWITCHGLU_ON_ALL_HARDWARE(PagedAttention);

TEST_P(PagedAttention, MatchesFloat64InChunksAndInSingleTokens) {
  for (const Case& sizes :
       {Case{{8, 1, 128}, 200}, Case{{3, 3, 16}, 131, 64, true}, Case{{6, 2, 80}, 140, 5},
        Case{{18, 1, 64}, 70, 1, true}, Case{{2, 1, 48}, 2300, 2200, true},
        Case{{4, 2, 256}, 150, 90, true}, Case{{18, 1, 512}, 70}, Case{{3, 1, 144}, 100},
        Case{{2, 2, 400}, 100, 33, true}, Case{{7, 1, 128}, 1100, 700}, Case{{4, 2, 128}, 300, 200},
        Case{{40, 40, 32}, 300}}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", heads of " << sizes.heads.head_dim);
      const Sequence sequence(sizes, dtype);
      int first = 0;
      for (const int count : {1, 16, 46, 1, 1, sizes.length - 69, 3, 1}) {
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

TEST_P(PagedAttention, AnyNumberOfThreadsGivesTheSameBits) {
  const Sequence sequence({{12, 2, 64}, 200, 170, true}, DType::kFloat32);
  std::ignore = sequence.run(0, 199, false);
  const std::vector<double> first = sequence.run(199, 1, false);
  for (const int threads : {1, 5, 16}) {
    const Threads scope(threads);
    EXPECT_TRUE(sequence.run(199, 1, false) == first) << threads << " threads";
  }
}

TEST_P(PagedAttention, BatchInvariantBitsDoNotDependOnTheChunks) {
  for (const DType dtype : kFloatTypes) {
    for (const int head_dim : {64, 128, 256, 512}) {
      const Sequence sequence({{6, 2, head_dim}, 200, 90, true}, dtype);
      std::vector<double> in_chunks;
      for (int first = 0; const int count : {1, 30, 1, 97, 1, 69, 1}) {
        const std::vector<double> y = sequence.run(first, count, true);
        in_chunks.insert(in_chunks.end(), y.begin(), y.end());
        first += count;
      }
      EXPECT_TRUE(in_chunks == sequence.run(0, 200, true)) << to_string(dtype) << ", " << head_dim;
    }
  }
}

}  // namespace
}  // namespace switchglu::test
