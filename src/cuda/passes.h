#pragma once

// The passes that are not products: the sort, the sum, and the unfused path's activation.

#include "cuda/product.h"

namespace switchglu::cuda {

struct Sort {
  Routing routing;
  Schedule schedule;
  int job_tokens = 0;
  void* zeros = nullptr;  ///< to clear
  int zero_bytes = 0;     ///< a multiple of 16
};

struct Activate {
  Activation activation;
  const float* gate = nullptr;
  const float* up = nullptr;
  Hidden hidden;
  int rows = 0;
  int pitch = 0;
};

/// Adds each token's `top_k` rows.
struct Sum {
  Hidden rows;  ///< [pairs, pitch]
  DType row_type = DType::kFloat32;
  int tokens = 0;
  int top_k = 0;
  int columns = 0;
  int pitch = 0;
  void* y = nullptr;
};

void launch_sort(const Launcher& launch, const Sort& sort);
void launch_activate(const Launcher& launch, const Activate& activate, DType dtype);
void launch_sum(const Launcher& launch, const Sum& sum, DType dtype);

/// See `prepare`.
void prepare_sort(const Gpu& gpu);
void prepare_elementwise(const Gpu& gpu);

}  // namespace switchglu::cuda
