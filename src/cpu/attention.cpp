#include <algorithm>

#include "backend/rotator.h"
#include "core/arithmetic.h"
#include "cpu/paths.h"
#include "cpu/processor.h"
#include "cpu/team.h"

namespace switchglu::cpu {

void run_rotation(const Rotation& rotation) {
  constexpr int kWorthThreads = 16;
  const int heads = rotation.all_heads();
  visit_float(rotation.cache.dtype, [&]<class X>(X) {
  // Neighbouring tokens share the cache lines of their keys.
#pragma omp parallel for num_threads(thread_count()) if (rotation.count * heads > kWorthThreads)
    for (int i = 0; i < rotation.count * heads; ++i) {
      Rotator<OneThread, X, true>(rotation, i / heads, i % heads).run();
    }
  });
}

void run_attention(const Kernels& kernels, const Attention& attention) {
  const Heads& heads = attention.cache.heads;
  // More rows at a time read the cache less often, and fewer occupy more threads.
  const bool is_decoding = attention.singles == attention.count;
  const bool has_few = is_decoding && attention.count * heads.keys < thread_count();
  const int step = has_few ? kAttentionStrip : kAttentionRows;
  const int parts = ceil_div((is_decoding ? 1 : kPageTokens) * heads.group(), step);
#pragma omp parallel for num_threads(thread_count()) schedule(dynamic)
  for (int task = 0; task < attention.count * heads.keys * parts; ++task) {
    const Stretch& stretch = attention.stretches[task / parts % attention.count];
    const int first = task % parts * step;
    const int rows = std::min(stretch.count * heads.group() - first, step);
    if (rows > 0) kernels.attend(attention, stretch, task / parts / attention.count, first, rows);
  }
}

}  // namespace switchglu::cpu
