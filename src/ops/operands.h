#pragma once

// The checks that every operation makes of its tensors.

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "ops/experts.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu {

Shape without_last(const Shape& shape);
Shape with_last(Shape shape, std::int64_t extent);

void check_float(std::string_view name, DType dtype);
/// Refuses a type other than that of the tensor `other`.
void check_like(std::string_view name, DType dtype, std::string_view other, DType expected);
void check_shape(std::string_view name, const Shape& shape, const Shape& expected);

/// Returns the caller's workspace. Refuses one that is too small or misaligned.
void* get_workspace(const Context& context, std::size_t needed);

/// Refuses all but 32- and 64-bit integers.
Ids ids_of(std::string_view name, const TensorView& tensor);

/// Refuses more `things` than an int can count.
int count_of(std::string_view name, std::int64_t count, std::string_view things);

template <class Void>
Void* element_at(const BasicTensorView<Void>& tensor, std::int64_t index) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(tensor.data) + index * static_cast<std::int64_t>(size_of(tensor.dtype));
}

inline TensorView as_input(const MutableTensorView& tensor) {
  return {tensor.data, tensor.dtype, tensor.shape, tensor.device};
}

/// An operation's result, and the `owner` that decides its device.
struct Operands {
  std::string_view result_name;
  MutableTensorView result;
  std::string_view owner;
  Device device;

  /// Both refuse another shape or device, and null or misaligned data.
  void check_input(std::string_view name, const TensorView& input, const Shape& shape) const;
  void check_result(const Shape& shape) const;
  /// Takes an input of any shape.
  void check_input(std::string_view name, const TensorView& input) const {
    check_input(name, input, input.shape);
  }
};

}  // namespace switchglu
