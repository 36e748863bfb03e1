#pragma once

#include "core/type_list.h"
#include "cpu/kernels.h"
#include "cpu/kernels/activate.h"
#include "cpu/kernels/fixed_point.h"
#include "cpu/kernels/gating.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/stage.h"

namespace switchglu::cpu {

/// Every kernel, for one instruction set.
template <class Simd, class... Codec>
consteval Kernels make_kernels(TypeList<Codec...> /*codecs*/) {
  return {.codecs = {CodecKernels{stage<Simd, Codec>, multiply<Simd, Codec>}...},
          .activate = activate_rows<Simd>,
          .gate = gate<Simd>};
}

/// The same, but in fixed point for the codecs that can be.
template <class Simd, class... Codec>
consteval Kernels make_fixed_point_kernels(TypeList<Codec...> codecs) {
  Kernels kernels = make_kernels<Simd>(codecs);
  std::size_t index = 0;
  const auto replace = [&]<class One>(One) {
    if constexpr (kHasFixedPoint<One>) {
      kernels.codecs[index] = {fixed_point::stage<Simd>, fixed_point::multiply<Simd, One>};
    }
    ++index;
  };
  (replace(Codec{}), ...);
  return kernels;
}

}  // namespace switchglu::cpu
