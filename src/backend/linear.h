#pragma once

#include <optional>

#include "backend/backend.h"

namespace switchglu {

/// One matrix for every token, of which there are from 1 to `kMaxChunkPairs`.
struct Linear {
  PackedMatrix weights;
  int tokens = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;  ///< aligned only to its elements, like y
  void* y = nullptr;
  DType y_type = dtype;  ///< or float32
  /// The kernels for that also round no weight.
  bool batch_invariant = false;
  std::optional<Isa> max_isa = {};
  void* workspace = nullptr;
  void* stream = nullptr;
  const PackedMatrix* next = nullptr;  ///< a hint: weights that will be read soon after

  /// The same as a call of a layer that has one expert.
  [[nodiscard]] Problem problem() const {
    return {
        tokens, 1, dtype, Path::kGatherQmm, batch_invariant, max_isa, !weights.spec.exceeds(dtype)};
  }
  [[nodiscard]] Call call() const {
    return {.path = Path::kGatherQmm,
            .kernel = {},
            .dtype = dtype,
            .x = x,
            .routing = {.tokens = tokens, .top_k = 1, .experts = 1},
            .y = y,
            .workspace = workspace,
            .stream = stream};
  }
};

}  // namespace switchglu
