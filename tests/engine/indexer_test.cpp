// `SelectKeys` chooses a token's groups, and `Attention` then reads only those.

#include "ops/indexer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "ops/backend.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

constexpr int kLength = 1500;
constexpr int kPages = ceil_div(kLength, kPageTokens);

/// The last tokens of one sequence, whose pages are out of order.
class Indexer : public OnEveryTarget {
 protected:
  static int page_of(int position) { return kPages - 1 - position / kPageTokens; }
  static int place_of(int position) {
    return page_of(position) * kPageTokens + position % kPageTokens;
  }

  static std::shared_ptr<int> page_table() {
    std::vector<int> pages(kPages);
    std::iota(pages.rbegin(), pages.rend(), 0);
    return upload<int>(GetParam().device, pages);
  }

  static bench::Array array_of(const std::vector<float>& values, DType dtype) {
    bench::Array array(GetParam().device, dtype, {std::ssize(values)});
    array.write(values);
    return array;
  }

  template <class Op>
  static void run_operator(const Op& op) {
    const Backend& backend = backend_for(GetParam().device);
    const bench::Array workspace = workspace_of(backend.workspace_bytes(&op));
    const std::unique_ptr<Stream> stream = backend.make_stream();
    backend.run(op, {stream->handle(), workspace.mutable_view().data, GetParam().options()});
    stream->synchronize();
    EXPECT_TRUE(workspace.guards_intact());
  }

  /// Returns what a token's list should start with.
  static std::vector<int> expected_places(const IndexShape& shape, int position,
                                          const float* queries, const std::vector<float>& keys) {
    std::vector<float> scores(shape.whole_groups(position));
    for (int group = 0; float& score : scores) {
      const float* key = &keys[std::size_t{1} * place_of(group++ * shape.group_tokens) /
                               shape.group_tokens * shape.head_dim];
      for (std::ptrdiff_t head = 0; head < shape.heads; ++head)
        score += std::max(
            std::inner_product(key, key + shape.head_dim, queries + head * shape.head_dim, 0.0F),
            0.0F);
    }
    std::vector<int> groups(scores.size());
    std::iota(groups.begin(), groups.end(), 0);
    std::ranges::stable_sort(groups, std::greater(), [&](int group) { return scores[group]; });
    groups.resize(std::min<std::size_t>(groups.size(), shape.budget));
    std::ranges::sort(groups);
    if ((position + 1) % shape.group_tokens != 0) groups.push_back(shape.whole_groups(position));
    for (int& group : groups) group = place_of(group * shape.group_tokens);
    return groups;
  }
};
SWITCHGLU_ON_ALL_HARDWARE(Indexer);

/// The values are small integers, so that every score is exact and many tie.
TEST_P(Indexer, KeepsTheBestGroupsAndTheEarliestAmongEquals) {
  const Device device = GetParam().device;
  Random random(0);
  const auto integers = [&](std::size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::round(random.uniform(-1.5F, 1.5F));
    return values;
  };
  for (const IndexShape& shape : {IndexShape{4, 256, 4, 370}, {5, 16, 1, 100}, {1, 48, 16, 60}}) {
    for (const DType dtype : kFloatTypes) {
      for (const int count : {1, 27}) {
        const std::size_t query_size = std::size_t{1} * shape.heads * shape.head_dim;
        const std::vector<float> keys =
            integers(std::size_t{kPages} * shape.page_groups() * shape.head_dim);
        const std::vector<float> queries = integers(count * query_size);
        const bench::Array device_keys = array_of(keys, dtype);
        const bench::Array device_queries = array_of(queries, dtype);
        const auto segment =
            upload<Segment>(device, std::array{Segment{0, count, kLength - count, 0, 0}});
        const auto of_token = upload<int>(device, std::vector<int>(count));
        const auto pages = page_table();
        const bench::Array places(device, DType::kInt32, {count, shape.budget + 1});
        run_operator(SelectKeys{{shape,
                                 {1, count, count == 1 ? 1 : 0, segment.get(), of_token.get()},
                                 pages.get(),
                                 device_keys.mutable_view().data,
                                 device_queries.mutable_view().data},
                                dtype,
                                kLength,
                                static_cast<int*>(places.mutable_view().data)});
        EXPECT_TRUE(places.guards_intact());
        const auto lists = places.read_ints();
        for (std::size_t token = 0; std::cmp_less(token, count); ++token) {
          const std::vector<int> expected = expected_places(
              shape, kLength - count + static_cast<int>(token), &queries[token * query_size], keys);
          EXPECT_TRUE(
              std::equal(expected.begin(), expected.end(), &lists[token * (shape.budget + 1)]))
              << to_string(dtype) << ", heads of " << shape.head_dim << ", token " << token;
        }
      }
    }
  }
}

/// The queries are zero, so a token's result is the mean of the values that it sees.
TEST_P(Indexer, AttentionReadsNothingButWhatIsSelected) {
  constexpr int kGroup = 4;
  constexpr int kBudget = 40;
  const Device device = GetParam().device;
  for (const int head_dim : {64, 256}) {
    for (const DType dtype : kFloatTypes) {
      for (const int count : {1, 3}) {
        const KvCache sizes{{8, 1, head_dim}};
        // All these tokens are in the same unfinished group.
        const int first = kLength - 1 - count;
        std::vector<int> positions(std::size_t{kBudget} * kGroup + first % kGroup + count);
        std::ranges::generate(positions, [i = -1]() mutable {
          ++i;
          return i / kGroup * 9 * kGroup + i % kGroup;
        });
        std::iota(positions.begin() + std::ptrdiff_t{kBudget} * kGroup, positions.end(),
                  first - first % kGroup);

        // The order of a page's keys is the device's own, so only its values can be poisoned.
        std::vector<float> cache(std::size_t{kPages} * 2 * sizes.tile_elements(), NAN);
        for (const int position : positions) {
          float* page = &cache[std::size_t{2} * page_of(position) * sizes.tile_elements()];
          std::fill_n(page, sizes.tile_elements(), 1.0F);
          std::fill_n(
              page + sizes.tile_elements() + std::ptrdiff_t{position % kPageTokens} * head_dim,
              head_dim, static_cast<float>(position % 7));
        }
        std::vector<int> places;
        std::vector<double> expected;
        for (int token = 0; token < count; ++token) {
          for (std::size_t i = 0; i <= kBudget; ++i)
            places.push_back(place_of(positions[i * kGroup]));
          const auto seen = std::span(positions).first(positions.size() - count + token + 1);
          const double sum = std::accumulate(seen.begin(), seen.end(), 0.0,
                                             [](double all, int each) { return all + each % 7; });
          expected.insert(expected.end(), std::size_t{8} * head_dim,
                          sum / static_cast<double>(seen.size()));
        }

        const bench::Array device_cache = array_of(cache, dtype);
        const bench::Array queries = array_of(std::vector<float>(expected.size()), dtype);
        const bench::Array y(device, dtype, {std::ssize(expected)});
        const auto tile = upload<QueryTile>(device, std::array{QueryTile{0, count, first, 0}});
        const auto device_places = upload<int>(device, places);
        const auto pages = page_table();
        Attention op{.cache = {sizes.heads, dtype, device_cache.mutable_view().data},
                     .window = kLength,
                     .tile_count = 1,
                     .decode_tokens = count == 1 ? 1 : 0,
                     .tiles = tile.get(),
                     .pages = pages.get(),
                     .queries = queries.view().data,
                     .y = y.mutable_view().data};
        run_operator(op);
        EXPECT_TRUE(std::isnan(y.read().front())) << "dense attention meets the poison";
        op.selection = {device_places.get(), std::countr_zero(unsigned{kGroup}), kBudget};
        run_operator(op);
        expect_close(y.read(), expected, dtype);
      }
    }
  }
}

}  // namespace
}  // namespace switchglu::test
