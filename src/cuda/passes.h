#pragma once

// The passes that are not products: the sort, and the unfused path's activation and sum.

#include "cuda/product.h"

namespace switchglu::cuda {

struct Sort {
  Routing routing;
  Schedule schedule;
  int job_tokens = 0;
  int job_slots = 0;  ///< the length of the table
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
  const float* rows = nullptr;  ///< [pairs, padded_columns]
  int columns = 0;
  int padded_columns = 0;
  void* y = nullptr;
};

void launch_sort(const Launcher& launch, const Sort& sort);
void launch_activate(const Launcher& launch, const Activate& activate, DType dtype);
void launch_sum(const Launcher& launch, const WeightedSum& sum, DType dtype);

/// See `prepare`.
void prepare_sort(const Gpu& gpu);
void prepare_elementwise(const Gpu& gpu);

}  // namespace switchglu::cuda
