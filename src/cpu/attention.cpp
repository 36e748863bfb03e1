#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>

#include "backend/rotator.h"
#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/paths.h"
#include "cpu/team.h"

namespace switchglu::cpu {
namespace {

/// A *share* is one split of the pages of a token's head of keys. A workspace holds their rows,
/// [head of keys][token][split][head of its group].
constexpr int kMostShares = 64;

/// For single tokens. It ignores the number of threads, so that the bits do too.
int splits_of(const Attention& attention) {
  int most_pages = 1;
  for (const Stretch& token : std::span(attention.stretches, attention.count)) {
    const int first_page = attention.first_seen(token.position) / kPageTokens;
    most_pages = std::max(most_pages, token.position / kPageTokens + 1 - first_page);
  }
  return std::clamp(kMostShares / (attention.count * attention.cache.heads.keys), 1, most_pages);
}

/// A pass that waits for the splits' rows, and leaves its last barrier to the region.
void merge_splits(const Attention& attention, int splits) {
  const Heads& heads = attention.cache.heads;
  const int group = heads.group();
#pragma omp barrier
#pragma omp for schedule(static) nowait
  for (int i = 0; i < attention.count * heads.queries; ++i) {
    const int head_and_token = i / group;
    const auto split = [&](int number) -> const PartialRow& {
      const int share = head_and_token * splits + number;
      return static_cast<const PartialRow*>(attention.workspace)[share * group + i % group];
    };
    PartialRow whole{.sums = {}, .top = -FLT_MAX, .total = 0};
    for (int n = 0; n < splits; ++n) whole.top = std::max(whole.top, split(n).top);
    for (int n = 0; n < splits; ++n) {
      const PartialRow& part = split(n);
      const float weight = std::exp(part.top - whole.top);
      whole.total += weight * part.total;
#pragma omp simd
      for (int j = 0; j < heads.size; ++j) whole.sums[j] += weight * part.sums[j];
    }
    const Stretch& token = attention.stretches[head_and_token % attention.count];
    visit_float(attention.cache.dtype, [&]<class X>(X) {
      X* y = static_cast<X*>(attention.y) +
             attention.row_at(token, head_and_token / attention.count, i % group);
      for (int j = 0; j < heads.size; ++j) y[j] = from_float<X>(whole.sums[j] / whole.total);
    });
  }
}

}  // namespace

void run_rotation(const Rotation& rotation) {
  constexpr int kWorthThreads = 16;
  const int heads = rotation.all_heads();
  visit_float(rotation.cache.dtype, [&]<class X>(X) {
    // Neighbouring tokens share the cache lines of their keys.
    parallel_for(rotation.count * heads > kWorthThreads, rotation.count * heads,
                 [&](int i) { Rotator<OneThread, X, true>(rotation, i / heads, i % heads).run(); });
  });
}

std::size_t workspace_bytes(const Attention& attention) {
  return sizeof(PartialRow) * kMostShares * attention.cache.heads.group();
}

void run_attention(const Kernels& kernels, const Attention& attention) {
  const Heads& heads = attention.cache.heads;
  const bool is_decoding = attention.singles == attention.count;
  const int splits = is_decoding && !attention.batch_invariant ? splits_of(attention) : 1;
  const int shares = attention.count * heads.keys * splits;
  // More rows at a time read the cache less often, and fewer occupy more threads.
  const int step = is_decoding && 2 * shares <= thread_count() ? kAttentionStrip : kAttentionRows;
  const int parts = ceil_div((is_decoding ? 1 : kPageTokens) * heads.group(), step);
  auto* partials = static_cast<PartialRow*>(attention.workspace);
  in_parallel(true, [&] {
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < shares * parts; ++task) {
      const int share = task / parts;
      const Stretch& stretch = attention.stretches[share / splits % attention.count];
      const int first = task % parts * step;
      const int rows = std::min(stretch.count * heads.group() - first, step);
      if (rows <= 0) continue;
      const int first_partial = share * heads.group() + first;
      kernels.attend(attention, {.stretch = stretch,
                                 .key_head = share / splits / attention.count,
                                 .first = first,
                                 .count = rows,
                                 .split = share % splits,
                                 .splits = splits,
                                 .partials = splits > 1 ? partials + first_partial : nullptr});
    }
    if (splits > 1) merge_splits(attention, splits);
  });
}

}  // namespace switchglu::cpu
