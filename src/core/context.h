#pragma once

#include "switchglu/plan.h"

namespace switchglu {

/// Returns whether `act_bits` asks for 8-bit activations. Refuses any other number.
bool asks_for_8_bits(std::optional<int> act_bits);

/// What all the operators of one call share. A null workspace serves to ask for sizes and plans.
struct OpContext {
  void* stream = nullptr;  ///< a `cudaStream_t`, which the CPU ignores
  void* workspace = nullptr;
  Options options = {};
  /// Restricts the call to kernels whose result for a token does not depend on the other tokens.
  /// Those kernels apply scales in float32, so they also round no weight.
  bool batch_invariant = false;
  /// Lets the experts' GEMMs quantize their inputs to 8 bits, where that is quicker.
  bool quantizes_activations = false;

  /// Returns the context of a GEMM that is not the experts', which never quantizes its input.
  [[nodiscard]] OpContext exact() const { return {stream, workspace, options, batch_invariant}; }
  [[nodiscard]] OpContext with_workspace(void* other) const {
    return {stream, other, options, batch_invariant, quantizes_activations};
  }
};

}  // namespace switchglu
