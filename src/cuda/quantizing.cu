// A thread quantizes a group, or dequantizes a run.

#include "cuda/each.cuh"
#include "cuda/operators.h"
#include "formats/dequantizer.h"
#include "formats/quantizer.h"

namespace switchglu::cuda {
namespace {

template <class Quantizer>
struct QuantizeGroup {
  GroupsToQuantize groups;

  __device__ void operator()(std::int64_t group) const {
    Quantizer(groups, group).write(groups, group);
  }
};

template <class Codec>
struct DequantizeRun {
  static constexpr int kRun = GroupsToDequantize::kRun;

  GroupsToDequantize groups;

  __device__ void operator()(std::int64_t run) const {
    const std::array<float, kRun> values = groups.values<Codec>(run);
    visit_float(groups.dtype, [&]<class T>(T) {
      struct alignas(16) Run {
        T weights[kRun];
      } result;
      for (int i = 0; i < kRun; ++i) result.weights[i] = from_float<T>(values[i]);
      if (is_aligned(groups.weights, alignof(Run))) {
        static_cast<Run*>(groups.weights)[run] = result;
      } else {
        for (int i = 0; i < kRun; ++i) {
          static_cast<T*>(groups.weights)[run * kRun + i] = result.weights[i];
        }
      }
    });
  }
};

}  // namespace

void launch(const GroupsToQuantize& groups, const Gpu& gpu) {
  visit_quantizer(groups.format, [&]<class Quantizer>(std::type_identity<Quantizer>) {
    launch_each({gpu, groups.stream}, groups.count, QuantizeGroup<Quantizer>{groups});
  });
}

void launch(const GroupsToDequantize& groups, const Gpu& gpu) {
  visit_codec(groups.format, [&]<class Codec>(Codec) {
    if constexpr (kIsScaled<Codec>) {
      launch_each({gpu, groups.stream}, groups.runs, DequantizeRun<Codec>{groups});
    }
  });
}

}  // namespace switchglu::cuda
