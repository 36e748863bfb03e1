
#include "cpu/operators.h"
#include "cpu/threads.h"
#include "formats/quantizer.h"

namespace switchglu::cpu {

void run(const Quantize& op, const OpContext& /*context*/) {
  constexpr std::int64_t kWorthThreads = 256;
  visit_quantizer(op.format, [&]<class Quantizer>(std::type_identity<Quantizer>) {
    parallel_for(op.count > kWorthThreads, op.count,
                 [&](std::int64_t group) { Quantizer(op, group).write(op, group); });
  });
}

void run(const Dequantize& op, const OpContext& /*context*/) {
  constexpr std::int64_t kWorthThreads = 4096;
  visit_codec(op.format, [&]<class Codec>(Codec) {
    if constexpr (Codec::kIsScaled) {
      parallel_for(op.vectors > kWorthThreads, op.vectors, [&](std::int64_t index) {
        std::int64_t at = index * Dequantize::kVector;
        for (const float value : op.values<Codec>(index)) {
          write_float(op.weights, op.dtype, at++, value);
        }
      });
    }
  });
}

}  // namespace switchglu::cpu
