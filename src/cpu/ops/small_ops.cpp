// The operators that are no more than a loop over rows.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/operators.h"
#include "cpu/threads.h"
#include "ops/log_probs.h"
#include "ops/norm.h"
#include "ops/penalties.h"
#include "ops/rope.h"
#include "ops/rows.h"
#include "ops/sample.h"
#include "ops/top_k.h"

namespace switchglu::cpu {

namespace {

/// Below this size a copy is quicker on one thread.
constexpr std::int64_t kWorthBytes = 1 << 17;

}  // namespace

void run(const Embedding& op, const OpContext& /*context*/) {
  const int vectors = op.tokens * op.row_vectors();
  visit_codec(op.table.format, [&]<class Codec>(Codec) {
    parallel_for(vectors * kHiddenVector > kWorthElements, vectors,
                 [&](int i) { op.write<Codec>(i); });
  });
}

std::size_t workspace_of(const Argsort& /*op*/) { return Argsort::kKeys * sizeof(int); }

void run(const Argsort& op, const OpContext& context) {
  int* next_place = static_cast<int*>(context.workspace);
  std::fill_n(next_place, Argsort::kKeys, 0);
  for (int i = 0; i < op.count; ++i) ++next_place[op.key(i)];
  std::exclusive_scan(next_place, next_place + Argsort::kKeys, next_place, 0);
  for (int i = 0; i < op.count; ++i) {
    op.inverse[i] = next_place[op.key(i)]++;
    op.order[op.inverse[i]] = i;
  }
}

void run(const GatherRows& op, const OpContext& /*context*/) {
  const std::int64_t bytes = op.row_bytes;
  parallel_for(op.rows * bytes > kWorthBytes, op.rows, [&](int row) {
    std::byte* to = static_cast<std::byte*>(op.to) + row * bytes;
    if (const int source = op.source(row); source != kNoId) {
      std::memcpy(to, static_cast<const std::byte*>(op.from) + source * bytes, bytes);
    } else {
      std::memset(to, 0, bytes);
    }
  });
}

void run(const Add& op, const OpContext& /*context*/) {
  parallel_for(op.count > kWorthElements, op.count, op);
}

void run(const GatherColumns& op, const OpContext& /*context*/) {
  const int pairs = op.routing.pairs();
  parallel_for(std::int64_t{pairs} * op.columns > kWorthElements, pairs, [&](int pair) {
    const int expert = op.routing.expert(pair);
    const auto copy_row = [&]<class Word>(Word) {
      for (int column = 0; column < op.columns; ++column) op.copy<Word>(pair, expert, column);
    };
    size_of(op.dtype) == 2 ? copy_row(std::uint16_t{}) : copy_row(std::uint32_t{});
  });
}

void run(const RopeAppend& op, const OpContext& /*context*/) {
  constexpr int kWorthThreads = 16;
  const int heads = op.all_heads();
  visit_float(op.cache.dtype, [&]<class X>(X) {
    // Neighbouring tokens share the cache lines of their keys.
    visit_max_dim(op.cache.heads.head_dim, [&](auto max_dim) {
      parallel_for(op.count * heads > kWorthThreads, op.count * heads, [&](int i) {
        RopeHead<OneThread, X, true, max_dim>(op, i / heads, i % heads).run();
      });
    });
  });
}

void run(const GatedActivation& op, const OpContext& context) {
  const Kernels& kernels = tiled_kernels(context);
  constexpr std::int64_t kTaskColumns = 2048;  // elements of y in one task
  constexpr std::int64_t kWorthThreads = 1 << 15;
  const std::int64_t row_tasks = ceil_div(op.columns, kTaskColumns);
  parallel_for(op.rows * op.columns > kWorthThreads, op.rows * row_tasks, [&](std::int64_t task) {
    const std::int64_t column = task % row_tasks * kTaskColumns;
    kernels.gated_activation(op, task / row_tasks, column,
                             static_cast<int>(std::min(kTaskColumns, op.columns - column)));
  });
}
void run(const TopK& op, const OpContext& /*context*/) {
  constexpr std::int64_t kWorthThreads = 2048;
  parallel_for(op.tokens * op.experts > kWorthThreads, op.tokens,
               [&](std::int64_t token) { TopKSelector<OneThread, kMaxExperts>(op, token).run(); });
}
void run(const LogProbs& op, const OpContext& /*context*/) {
  parallel_for(op.count > 1, op.count, [&](int row) { op.apply<OneThread>(row); });
}

void run(const Penalties& op, const OpContext& /*context*/) {
  parallel_for(op.count > 1, op.count, [&](int row) { op.apply<OneThread>(row); });
}

void run(const Sample& op, const OpContext& /*context*/) {
  parallel_for(op.count > 1, op.count, [&](int row) {
    SampleScratch scratch;
    op.tokens[row] = RowSampler<OneThread>(op, row, scratch).run();
  });
}

}  // namespace switchglu::cpu
