#pragma once

#include <array>
#include <cstddef>

#include "cpu/kernels/decode.h"
#include "cpu/kernels/vector.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

template <class Simd>
void copy_as_floats(const void* values, DType dtype, int count, float* to) {
  visit_float(dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(values);
    int i = 0;
    for (; i + Simd::kLanes <= count; i += Simd::kLanes) {
      store<Simd>(to + i, load_as_floats<Simd, T>(from + i));
    }
    for (; i < count; ++i) to[i] = to_float(from[i]);
  });
}

/// What undoes the decoder's factor in each column of a span.
template <class Decode>
inline constexpr std::array<float, kMaxSpan> kInverseFactors = [] {
  std::array<float, kMaxSpan> inverses{};
  for (int i = 0; i < kMaxSpan; ++i) inverses[i] = 1 / Decode::factor(i % Decode::kStep);
  return inverses;
}();

/// See `CodecKernels::stage`.
template <class Simd, class Codec>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  copy_as_floats<Simd>(values, dtype, count, row + first);
  if constexpr (kIsScaled<Codec>) {
    using Decode = Decoder<Simd, typename Codec::Code>;
    static_assert(Codec::kGroupSizes[0] % Decode::kStep == 0);
    static_assert(Codec::kGroupSizes[0] % Simd::kLanes == 0);
    float* sums = row + layout.columns + first / layout.span_columns;
    for (float* span = row + first; span < row + first + count; span += layout.span_columns) {
      Floats<Simd> lanes{};
      for (int i = 0; i < layout.span_columns; i += Simd::kLanes) {
        const Floats<Simd> x = load<Simd>(span + i);
        lanes += x;
        store<Simd>(span + i, x * load<Simd>(&kInverseFactors<Decode>[i]));
      }
      if constexpr (Codec::kHasOffsets) {
        float sum = 0;
        for (int lane = 0; lane < Simd::kLanes; ++lane) sum += lanes[lane];
        *sums++ = sum;
      }
    }
  }
}

}  // namespace switchglu::cpu
