#pragma once

#include "core/type_list.h"
#include "cpu/kernels.h"
#include "cpu/kernels/activate.h"
#include "cpu/kernels/attend.h"
#include "cpu/kernels/gating.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/stage.h"

namespace switchglu::cpu {

/// Every kernel, for one instruction set.
template <class Simd, class... Codec>
consteval Kernels make_kernels(TypeList<Codec...> /*codecs*/) {
  return {.codecs = {CodecKernels{stage<Simd, Codec>, multiply<Simd, Codec>}...},
          .activate = activate_rows<Simd>,
          .gate = gate<Simd>,
          .attend = attend<Simd>};
}

}  // namespace switchglu::cpu
