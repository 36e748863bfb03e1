#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/paths.h"

namespace switchglu::cpu {

void run_gating(const Kernels& kernels, const Gating& gating) {
  constexpr std::int64_t kStretch = 2048;  // elements of y in one task
  constexpr std::int64_t kWorthThreads = 1 << 15;
  const std::int64_t stretches = ceil_div(gating.width, kStretch);
  parallel_for(gating.rows * gating.width > kWorthThreads, gating.rows * stretches,
               [&](std::int64_t task) {
                 const std::int64_t column = task % stretches * kStretch;
                 kernels.gate(gating, task / stretches, column,
                              static_cast<int>(std::min(kStretch, gating.width - column)));
               });
}

}  // namespace switchglu::cpu
