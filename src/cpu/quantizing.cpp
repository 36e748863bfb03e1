#include "cpu/parallel.h"
#include "cpu/paths.h"
#include "formats/dequantizer.h"
#include "formats/quantizer.h"

namespace switchglu::cpu {

void run_quantizing(const GroupsToQuantize& groups) {
  constexpr std::int64_t kWorthThreads = 256;
  visit_quantizer(groups.format, [&]<class Quantizer>(std::type_identity<Quantizer>) {
    parallel_for(groups.count > kWorthThreads, groups.count,
                 [&](std::int64_t group) { Quantizer(groups, group).write(groups, group); });
  });
}

void run_dequantizing(const GroupsToDequantize& groups) {
  constexpr std::int64_t kWorthThreads = 4096;
  visit_codec(groups.format, [&]<class Codec>(Codec) {
    if constexpr (kIsScaled<Codec>) {
      parallel_for(groups.runs > kWorthThreads, groups.runs, [&](std::int64_t run) {
        std::int64_t at = run * GroupsToDequantize::kRun;
        for (const float value : groups.values<Codec>(run)) {
          write_float(groups.weights, groups.dtype, at++, value);
        }
      });
    }
  });
}

}  // namespace switchglu::cpu
