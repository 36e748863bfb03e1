#include "checkpoint/importers/zero_points.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/system.h"
#include "formats/stored.h"

namespace switchglu::importers {
namespace {

/// Puts the codes of one bit stream in `order`, in place. `codes` is scratch.
void permute_row(std::byte* row, int bits, const std::vector<std::int32_t>& order,
                 std::vector<std::uint8_t>& codes) {
  // Eight codes are `bits` whole bytes.
  const std::size_t runs = order.size() / 8;
  for (std::size_t run = 0; run < runs; ++run) {
    std::uint64_t packed = 0;
    for (int i = 0; i < bits; ++i)
      packed |= std::to_integer<std::uint64_t>(row[run * bits + i]) << 8 * i;
    for (int i = 0; i < 8; ++i) codes[8 * run + i] = packed >> i * bits & ((1U << bits) - 1);
  }
  for (std::size_t run = 0; run < runs; ++run) {
    std::uint64_t packed = 0;
    for (int i = 0; i < 8; ++i) packed |= std::uint64_t{codes[order[8 * run + i]]} << i * bits;
    for (int i = 0; i < bits; ++i) row[run * bits + i] = static_cast<std::byte>(packed >> 8 * i);
  }
}

}  // namespace

void sort_columns(Module& module, const Part& g_idx, std::int64_t block) {
  if (!g_idx) return;
  const Part codes = module.weight;
  const std::int64_t columns = module.columns.value_or(0);
  check_shape(require(g_idx, kWords, 1), {columns}, codes);
  const auto group_of = [&](std::int64_t column) {
    return load_unaligned<std::int32_t>(bytes_of(g_idx) + 4 * column);
  };
  std::vector<std::int32_t> order(columns);
  std::iota(order.begin(), order.end(), 0);
  const bool is_sorted = std::ranges::is_sorted(order, {}, group_of);
  if (!is_sorted) std::ranges::stable_sort(order, {}, group_of);
  for (std::int64_t place = 0; place < columns; ++place) {
    if (group_of(order[place]) == place / block) continue;
    refuse("{} puts column {} in group {}: expected {} columns in each group from 0 on", g_idx.name,
           order[place], group_of(order[place]), block);
  }
  if (is_sorted) return;

  module.column_order = order;
  module.weight.convert = [codes, order](std::int64_t index, std::byte* to) {
    if (codes.convert) {
      codes.convert(index, to);
    } else {
      std::memcpy(to, codes->data, codes->bytes());
    }
    const std::int64_t row_bytes = codes->shape[1] * kWordBits / 8;
    const auto bits = static_cast<int>(8 * row_bytes / std::ssize(order));
#pragma omp parallel num_threads(thread_count())
    {
      std::vector<std::uint8_t> scratch(order.size());
#pragma omp for
      for (std::int64_t row = 0; row < codes->shape[0]; ++row) {
        permute_row(to + row * row_bytes, bits, order, scratch);
      }
    }
  };
}

}  // namespace switchglu::importers
