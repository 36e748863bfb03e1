#pragma once

#include <cstdint>
#include <optional>

#include "core/portability.h"
#include "switchglu/activation.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// A gated activation by itself, or its backward pass, of at least one element. Pointers are
/// aligned only to their elements.
struct Gating {
  Activation activation;
  DType dtype = DType::kFloat32;
  bool interleaved = false;
  std::int64_t rows = 0;
  std::int64_t width = 0;  ///< of y
  const void* gate_up = nullptr;
  const void* y_gradient = nullptr;  ///< null in the forward pass
  void* out = nullptr;               ///< y, or the gradient of `gate_up`
  void* stream = nullptr;
  std::optional<Isa> max_isa;

  /// Where the gates and ups for `count` neighbouring elements of y, from `column` on, lie: in two
  /// runs of `count` elements.
  struct Runs {
    std::int64_t first, second;
  };
  [[nodiscard]] SWITCHGLU_INLINE Runs runs(std::int64_t row, std::int64_t column, int count) const {
    const std::int64_t first = 2 * row * width + (interleaved ? 2 * column : column);
    return {first, first + (interleaved ? count : width)};
  }
};

}  // namespace switchglu
