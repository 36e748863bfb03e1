#pragma once

// The passes that are not products: the sort, and the unfused path's activation and sum.

#include "cuda/product.h"

namespace switchglu::cuda {

struct Sort {
  Routing routing;
  Schedule schedule;
  int job_tokens = 0;
  int* counters = nullptr;  ///< to clear
  int counter_count = 0;
};

struct Activate {
  Activation activation;
  const float* gate = nullptr;
  const float* up = nullptr;
  Hidden hidden;
  std::int64_t couples = 0;
};

struct WeightedSum {
  Routing routing;
  Hidden rows;  ///< [pairs, padded_columns]
  DType row_type = DType::kFloat32;
  const int* places = nullptr;  ///< where the rows are sorted
  int columns = 0;
  int padded_columns = 0;
  void* y = nullptr;
};

/// Gives each float16 row one exponent, its largest.
struct AlignExponents {
  Hidden hidden;
  int rows = 0;
  int pitch = 0;
};

void launch_align(const Launcher& launch, const AlignExponents& align);
void launch_sort(const Launcher& launch, const Sort& sort);
void launch_activate(const Launcher& launch, const Activate& activate, DType dtype);
void launch_sum(const Launcher& launch, const WeightedSum& sum, DType dtype);

/// See `prepare`.
void prepare_sort(const Gpu& gpu);
void prepare_elementwise(const Gpu& gpu);

}  // namespace switchglu::cuda
