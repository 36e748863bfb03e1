#pragma once

// The checks that every operation makes of its tensors.

#include <cstdint>
#include <string_view>

#include "switchglu/tensor.h"

namespace switchglu {

Shape without_last(const Shape& shape);
Shape with_last(Shape shape, std::int64_t extent);

/// An operation's result, and the `owner` that decides its device.
struct Operands {
  std::string_view result_name;
  MutableTensorView result;
  std::string_view owner;
  Device device;

  /// Both refuse another shape or device, and null or misaligned data.
  void check_input(std::string_view name, const TensorView& input, const Shape& shape) const;
  void check_result(const Shape& shape) const;
};

}  // namespace switchglu
