// A thread quantizes a group, or dequantizes a vector.

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "formats/quantizer.h"

namespace switchglu::cuda {

namespace {

template <class Quantizer>
struct QuantizeGroup {
  Quantize op;

  __device__ void operator()(std::int64_t group) const { Quantizer(op, group).write(op, group); }
};

template <class Codec>
struct DequantizeVector {
  static constexpr int kVector = Dequantize::kVector;

  Dequantize op;

  __device__ void operator()(std::int64_t index) const {
    const std::array<float, kVector> values = op.values<Codec>(index);
    visit_float(op.dtype, [&]<class T>(T) {
      struct alignas(16) Vector {
        T weights[kVector];
      } result;
      for (int i = 0; i < kVector; ++i) result.weights[i] = from_float<T>(values[i]);
      if (is_aligned(op.weights, alignof(Vector))) {
        static_cast<Vector*>(op.weights)[index] = result;
      } else {
        for (int i = 0; i < kVector; ++i) {
          static_cast<T*>(op.weights)[index * kVector + i] = result.weights[i];
        }
      }
    });
  }
};

}  // namespace

void launch(const Quantize& op, const OpContext& context, const Gpu& gpu) {
  visit_quantizer(op.format, [&]<class Quantizer>(std::type_identity<Quantizer>) {
    launch_for_each({gpu, context.stream}, op.count, QuantizeGroup<Quantizer>{op});
  });
}

void launch(const Dequantize& op, const OpContext& context, const Gpu& gpu) {
  visit_codec(op.format, [&]<class Codec>(Codec) {
    if constexpr (Codec::kIsScaled) {
      launch_for_each({gpu, context.stream}, op.vectors, DequantizeVector<Codec>{op});
    }
  });
}

}  // namespace switchglu::cuda
