#include "backend/rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/paths.h"

namespace switchglu::cpu {
namespace {

constexpr std::int64_t kWorthThreads = 1 << 17;  // bytes

}  // namespace

std::size_t ordering_workspace_bytes() { return Ordering::kKeys * sizeof(int); }

void run_ordering(const Ordering& ordering) {
  int* next_place = static_cast<int*>(ordering.workspace);
  std::fill_n(next_place, Ordering::kKeys, 0);
  for (int i = 0; i < ordering.count; ++i) ++next_place[ordering.key(i)];
  std::exclusive_scan(next_place, next_place + Ordering::kKeys, next_place, 0);
  for (int i = 0; i < ordering.count; ++i) {
    ordering.places[i] = next_place[ordering.key(i)]++;
    ordering.order[ordering.places[i]] = i;
  }
}

void run_taking(const Taking& taking) {
  const std::int64_t bytes = taking.row_bytes;
  parallel_for(taking.rows * bytes > kWorthThreads, taking.rows, [&](int row) {
    std::byte* to = static_cast<std::byte*>(taking.to) + row * bytes;
    if (const int source = taking.source(row); source != kNowhere) {
      std::memcpy(to, static_cast<const std::byte*>(taking.from) + source * bytes, bytes);
    } else {
      std::memset(to, 0, bytes);
    }
  });
}

void run_adding(const Adding& adding) {
  parallel_for(adding.count > kWorthThreads / 4, adding.count, adding);
}

void run_id_mapping(const IdMapping& mapping) { parallel_for(false, mapping.count, mapping); }

void run_column_gather(const ColumnGather& gather) {
  const int pairs = gather.routing.pairs();
  parallel_for(std::int64_t{pairs} * gather.columns > kWorthThreads / 4, pairs, [&](int pair) {
    const int expert = gather.routing.expert(pair);
    const auto copy_row = [&]<class Word>(Word) {
      for (int column = 0; column < gather.columns; ++column)
        gather.copy<Word>(pair, expert, column);
    };
    size_of(gather.dtype) == 2 ? copy_row(std::uint16_t{}) : copy_row(std::uint32_t{});
  });
}

}  // namespace switchglu::cpu
