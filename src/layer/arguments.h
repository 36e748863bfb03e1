#pragma once

#include <cstdint>
#include <optional>

#include "switchglu/tensor.h"

namespace switchglu {

/// A call's tensors, for either layer.
struct Arguments {
  TensorView x;
  TensorView indices;
  std::optional<TensorView> scores;
  MutableTensorView y;

  [[nodiscard]] std::int64_t top_k() const { return indices.shape[-1]; }
  [[nodiscard]] std::int64_t tokens() const;
  [[nodiscard]] bool x_per_pair() const { return x.shape.rank() > indices.shape.rank(); }
};

/// What a layer expects of them.
struct Signature {
  Device device;
  std::int64_t experts = 0;
  std::int64_t in_features = 0;
  std::int64_t out_features = 0;
  bool takes_x_per_pair = false;
};

/// Refuses tensors whose shapes, types, devices or addresses do not fit.
void check_arguments(const Arguments& arguments, const Signature& signature);

}  // namespace switchglu
