#pragma once

#include "cpu/isa/vector.h"
#include "ops/indexer.h"

namespace switchglu::cpu {

/// Returns a key's score for a token. Four heads at a time share each load of the key.
template <class Simd, class X>
SWITCHGLU_INLINE float score_key(const Index& index, int token, const X* key) {
  constexpr int kHeads = 4;
  const IndexShape& shape = index.shape;
  float score = 0;
  for (int head = 0; head < shape.heads; head += kHeads) {
    const int count = shape.heads - head < kHeads ? shape.heads - head : kHeads;
    Floats<Simd> dots[kHeads] = {};
    for (int i = 0; i < shape.head_dim; i += Simd::kLanes) {
      const Floats<Simd> keys = load_as_floats<Simd, X>(key + i);
      for (int h = 0; h < kHeads; ++h) {
        const X* query = index.query<X>(token, head + (h < count ? h : 0));
        dots[h] = Simd::fma(load_as_floats<Simd, X>(query + i), keys, dots[h]);
      }
    }
    for (int h = 0; h < count; ++h) {
      const float dot = sum_lanes<Simd>(dots[h]);
      score += dot < 0 ? 0 : dot;
    }
  }
  return score;
}

/// See `Kernels::score_groups`.
template <class Simd>
void score_groups(const SelectKeys& op, int token, int first, int end, float* scores) {
  const Index& index = op.index;
  const Segment& segment = index.segments.at(token);
  visit_float(op.dtype, [&]<class X>(X) {
    for (int group = first; group < end; ++group)
      scores[group] = score_key<Simd>(index, token, index.key<X>(segment, group));
  });
}

}  // namespace switchglu::cpu
