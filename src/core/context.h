#pragma once

#include "switchglu/plan.h"

namespace switchglu {

/// What all the operators of one call share. A null workspace serves to ask for sizes and plans.
struct OpContext {
  void* stream = nullptr;  ///< a `cudaStream_t`, which the CPU ignores
  void* workspace = nullptr;
  Options options = {};
  /// Restricts the call to kernels whose result for a token does not depend on the other tokens.
  /// Those kernels apply scales in float32, so they also round no weight.
  bool batch_invariant = false;

  [[nodiscard]] OpContext with_workspace(void* other) const {
    return {stream, other, options, batch_invariant};
  }
};

}  // namespace switchglu
