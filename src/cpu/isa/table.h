#pragma once

#include "core/common.h"
#include "cpu/attention/delta_rule.h"
#include "cpu/attention/flash.h"
#include "cpu/attention/index_scores.h"
#include "cpu/gemm/tiled.h"
#include "cpu/kernels.h"
#include "cpu/ops/gated_activation.h"

namespace switchglu::cpu {

/// Returns every kernel, for one instruction set.
template <class Simd, class... Codec>
consteval Kernels make_kernels(TypeList<Codec...> /*codecs*/) {
  return {.codecs = {CodecKernels{stage<Simd, Codec>, multiply<Simd, Codec>}...},
          .activate = activate_rows<Simd>,
          .gated_activation = gated_activation<Simd>,
          .attend = attend<Simd>,
          .score_groups = score_groups<Simd>,
          .delta_rule = delta_rule<Simd>};
}

}  // namespace switchglu::cpu
