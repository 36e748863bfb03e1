// How the token mixers are divided among threads. The headers beside this have the arithmetic.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>

#include "cpu/operators.h"
#include "cpu/threads.h"

namespace switchglu::cpu {

namespace {

/// A *partial* is one split of the pages of a token's KV head. A workspace holds their rows,
/// [KV head][token][split][head of its group].
constexpr int kMaxPartials = 64;

/// Returns flash-decoding's number of splits. It ignores the number of threads, so that the bits do
/// too.
int splits_of(const Attention& op) {
  int max_pages = 1;
  for (const QueryTile& token : std::span(op.tiles, op.tile_count)) {
    const int first_page = op.window_start(token.position) / kPageTokens;
    max_pages = std::max(
        max_pages, op.selection.packed_position(token.position) / kPageTokens + 1 - first_page);
  }
  return std::clamp(kMaxPartials / (op.tile_count * op.cache.heads.num_kv_heads), 1, max_pages);
}

/// This pass waits for the splits' rows, and leaves its last barrier to the region.
void merge_splits(const Attention& op, const PartialRow* partials, int splits) {
  const Heads& heads = op.cache.heads;
  const int group = heads.group();
#pragma omp barrier
#pragma omp for schedule(static) nowait
  for (int i = 0; i < op.tile_count * heads.num_heads; ++i) {
    const int head_and_token = i / group;
    const auto split = [&](int number) -> const PartialRow& {
      const int partial = head_and_token * splits + number;
      return partials[partial * group + i % group];
    };
    PartialRow whole{.sums = {}, .top = -FLT_MAX, .total = 0};
    for (int n = 0; n < splits; ++n) whole.top = std::max(whole.top, split(n).top);
    for (int n = 0; n < splits; ++n) {
      const PartialRow& part = split(n);
      const float weight = std::exp(part.top - whole.top);
      whole.total += weight * part.total;
#pragma omp simd
      for (int j = 0; j < heads.head_dim; ++j) whole.sums[j] += weight * part.sums[j];
    }
    const QueryTile& token = op.tiles[head_and_token % op.tile_count];
    visit_float(op.cache.dtype, [&]<class X>(X) {
      const int kv_head = head_and_token / op.tile_count;
      X* y = static_cast<X*>(op.y) + op.row_offset(token, kv_head, i % group);
      if (op.gates.data != nullptr) {
        const X* gates = op.gates_of<X>(token.first, op.head_of(kv_head, i % group));
        for (int j = 0; j < heads.head_dim; ++j) whole.sums[j] *= sigmoid(to_float(gates[j]));
      }
      for (int j = 0; j < heads.head_dim; ++j) y[j] = from_float<X>(whole.sums[j] / whole.total);
    });
  }
}

}  // namespace

std::size_t workspace_of(const Attention& op) {
  return sizeof(PartialRow) * kMaxPartials * op.cache.heads.group();
}

void run(const Attention& op, const OpContext& context) {
  if (op.append != nullptr) run(*op.append, context);
  if (op.tile_count == 0) return;
  const Kernels& kernels = tiled_kernels(context);
  const Heads& heads = op.cache.heads;
  const bool is_decoding = op.decode_tokens == op.tile_count;
  const int splits = is_decoding && !context.batch_invariant ? splits_of(op) : 1;
  const int partial_count = op.tile_count * heads.num_kv_heads * splits;
  // More rows at a time read the cache less often, and fewer occupy more threads.
  const int step =
      is_decoding && 2 * partial_count <= thread_count() ? kAttentionMicroRows : kAttentionRows;
  const int parts = ceil_div((is_decoding ? 1 : kPageTokens) * heads.group(), step);
  auto* partials = static_cast<PartialRow*>(context.workspace);
  in_parallel(true, [&] {
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < partial_count * parts; ++task) {
      const int partial = task / parts;
      const QueryTile& tile = op.tiles[partial / splits % op.tile_count];
      const int first = task % parts * step;
      const int rows = std::min(tile.count * heads.group() - first, step);
      if (rows <= 0) continue;
      const int first_partial = partial * heads.group() + first;
      kernels.attend(op, {.tile = tile,
                          .kv_head = partial / splits / op.tile_count,
                          .first = first,
                          .count = rows,
                          .split = partial % splits,
                          .splits = splits,
                          .partials = splits > 1 ? partials + first_partial : nullptr});
    }
    if (splits > 1) merge_splits(op, partials, splits);
  });
}

std::size_t workspace_of(const SelectKeys& op) { return op.workspace_bytes(); }

void run(const SelectKeys& op, const OpContext& context) {
  constexpr int kTaskGroups = 256;
  const Kernels& kernels = tiled_kernels(context);
  const int tokens = op.index.segments.tokens;
  for (int first = 0; first < tokens; first += op.round_tokens()) {
    const int count = std::min(tokens - first, op.round_tokens());
    const auto scores_of = [&](int token) {
      return static_cast<float*>(context.workspace) + std::int64_t{token - first} * op.max_groups;
    };
    int parts = 0;
    for (int token = first; token < first + count; ++token)
      parts = std::max(parts, ceil_div(op.scored_groups(token), kTaskGroups));
    // Neighbouring tasks read the same keys.
    parallel_for(parts * count > 1, parts * count, [&](int task) {
      const int token = first + task % count;
      const int group = task / count * kTaskGroups;
      kernels.score_groups(op, token, group, std::min(group + kTaskGroups, op.scored_groups(token)),
                           scores_of(token));
    });
    parallel_for(count > 1, count, [&](int i) {
      RadixBins bins;
      op.select<OneThread>(first + i, scores_of(first + i), bins);
    });
  }
}

void run(const GatedDeltaRule& op, const OpContext& context) {
  const Kernels& kernels = tiled_kernels(context);
  const int count = op.segments.count;
  // Each thread gets some heads of every segment, since their lengths differ.
  parallel_for(true, op.heads.key_heads * count, [&](int task) {
    kernels.delta_rule(op, op.segments.list[task % count], task / count);
  });
}

}  // namespace switchglu::cpu
