#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/paths.h"
#include "cpu/processor.h"

namespace switchglu::cpu {

void run_gating(const Kernels& kernels, const Gating& gating) {
  constexpr std::int64_t kStretch = 2048;  // elements of y in one task
  constexpr std::int64_t kWorthThreads = 1 << 15;
  const std::int64_t stretches = ceil_div(gating.width, kStretch);
#pragma omp parallel for num_threads(thread_count()) if (gating.rows * gating.width > kWorthThreads)
  for (std::int64_t task = 0; task < gating.rows * stretches; ++task) {
    const std::int64_t column = task % stretches * kStretch;
    kernels.gate(gating, task / stretches, column,
                 static_cast<int>(std::min(kStretch, gating.width - column)));
  }
}

}  // namespace switchglu::cpu
