#pragma once

// The layer's gated activations as operators of their own. They compute in float32, allocate
// nothing, and on a GPU only launch a kernel.

#include <optional>

#include "switchglu/activation.h"
#include "switchglu/error.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu {

struct GateOptions {
  /// Whether gate and up alternate, rather than each filling one half of a row.
  bool interleaved = false;
  /// A `cudaStream_t`. On the CPU the call has finished when it returns.
  void* stream = nullptr;
  std::optional<Isa> max_isa = Options::from_environment().max_isa;
};

/// Computes `y`, [..., K], from `gate_up`, [..., 2K], gate first. Both are float32, float16 or
/// bfloat16 alike.
void gated_activation(const Activation& activation, const TensorView& gate_up,
                      const MutableTensorView& y, const GateOptions& options = {});

/// Computes the `gradient` of `gate_up`, in its shape and layout, from that of `y`.
void gated_activation_backward(const Activation& activation, const TensorView& gate_up,
                               const TensorView& y_gradient, const MutableTensorView& gradient,
                               const GateOptions& options = {});

inline void swiglu(const TensorView& gate_up, const MutableTensorView& y,
                   const GateOptions& options = {}) {
  gated_activation({Activation::Kind::kSwiGLU}, gate_up, y, options);
}

inline void geglu(const TensorView& gate_up, const MutableTensorView& y,
                  const GateOptions& options = {}) {
  gated_activation({Activation::Kind::kGeGLU}, gate_up, y, options);
}

inline void clipped_swiglu(const TensorView& gate_up, const MutableTensorView& y,
                           float alpha = Activation{}.alpha, float limit = Activation{}.limit,
                           const GateOptions& options = {}) {
  gated_activation({Activation::Kind::kClippedSwiGLU, alpha, limit}, gate_up, y, options);
}

inline void clamped_swiglu(const TensorView& gate_up, const MutableTensorView& y,
                           float limit = Activation::kClampedLimit,
                           const GateOptions& options = {}) {
  gated_activation({.kind = Activation::Kind::kClampedSwiGLU, .limit = limit}, gate_up, y, options);
}

}  // namespace switchglu
