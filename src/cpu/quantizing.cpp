#include "cpu/paths.h"
#include "cpu/processor.h"
#include "formats/dequantizer.h"
#include "formats/quantizer.h"

namespace switchglu::cpu {

void run_quantizing(const GroupsToQuantize& groups) {
  constexpr std::int64_t kWorthThreads = 256;
  visit_quantizer(groups.format, [&]<class Quantizer>(std::type_identity<Quantizer>) {
#pragma omp parallel for num_threads(thread_count()) if (groups.count > kWorthThreads)
    for (std::int64_t group = 0; group < groups.count; ++group) {
      Quantizer(groups, group).write(groups, group);
    }
  });
}

void run_dequantizing(const GroupsToDequantize& groups) {
  constexpr std::int64_t kWorthThreads = 4096;
  visit_codec(groups.format, [&]<class Codec>(Codec) {
    if constexpr (kIsScaled<Codec>) {
#pragma omp parallel for num_threads(thread_count()) if (groups.runs > kWorthThreads)
      for (std::int64_t run = 0; run < groups.runs; ++run) {
        std::int64_t at = run * GroupsToDequantize::kRun;
        for (const float value : groups.values<Codec>(run)) {
          write_float(groups.weights, groups.dtype, at++, value);
        }
      }
    }
  });
}

}  // namespace switchglu::cpu
