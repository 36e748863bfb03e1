#include "ops/operands.h"

#include <climits>

#include "core/common.h"
#include "core/floats.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

template <class Void>
void check_tensor(const Operands& operands, std::string_view name,
                  const BasicTensorView<Void>& tensor, const Shape& shape) {
  check_shape(name, tensor.shape, shape);
  if (tensor.device != operands.device) {
    refuse("{} is on {}, but {} is on {}", name, to_string(tensor.device), operands.owner,
           to_string(operands.device));
  }
  if (tensor.bytes() == 0) return;
  if (tensor.data == nullptr) refuse("{} has elements, but its data is null", name);
  if (!is_aligned(tensor.data, size_of(tensor.dtype))) {
    refuse("{} is not aligned to its {}-byte elements", name, size_of(tensor.dtype));
  }
}

}  // namespace

Shape without_last(const Shape& shape) {
  Shape leading;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) leading.push_back(shape[axis]);
  return leading;
}

Shape with_last(Shape shape, std::int64_t extent) {
  shape.push_back(extent);
  return shape;
}

void check_float(std::string_view name, DType dtype) {
  if (is_float(dtype)) return;
  refuse("{} is {}: expected float32, float16 or bfloat16", name, to_string(dtype));
}

void check_like(std::string_view name, DType dtype, std::string_view other, DType expected) {
  if (dtype == expected) return;
  refuse("{} is {}: expected {}, like {}", name, to_string(dtype), to_string(expected), other);
}

void check_shape(std::string_view name, const Shape& shape, const Shape& expected) {
  if (shape == expected) return;
  refuse("{} has shape {}: expected {}", name, to_string(shape), to_string(expected));
}

void* get_workspace(const Context& context, std::size_t needed) {
  void* workspace = context.get_workspace ? context.get_workspace(needed) : context.workspace;
  const std::size_t stated = context.get_workspace ? needed : context.workspace_bytes;
  const std::size_t given = workspace == nullptr ? 0 : stated;
  if (given < needed) refuse("the workspace has {} bytes: the plan needs {}", given, needed);
  if (!is_aligned(workspace, kAlignment))
    refuse("the workspace is not aligned to {} bytes", kAlignment);
  return workspace;
}

Ids ids_of(std::string_view name, const TensorView& tensor) {
  const bool wide = tensor.dtype == DType::kInt64 || tensor.dtype == DType::kUInt64;
  if (!wide && tensor.dtype != DType::kInt32 && tensor.dtype != DType::kUInt32) {
    refuse("{} is {}: expected 32- or 64-bit integers", name, to_string(tensor.dtype));
  }
  return {tensor.data, wide};
}

int count_of(std::string_view name, std::int64_t count, std::string_view things) {
  if (count > INT_MAX) refuse("{} has {} {}: expected at most {}", name, count, things, INT_MAX);
  return static_cast<int>(count);
}

void Operands::check_input(std::string_view name, const TensorView& input,
                           const Shape& shape) const {
  check_tensor(*this, name, input, shape);
  // Kernels write parts of the result while others still read the inputs.
  const auto input_start = reinterpret_cast<std::uintptr_t>(input.data);
  const auto result_start = reinterpret_cast<std::uintptr_t>(result.data);
  if (input_start < result_start + result.bytes() && result_start < input_start + input.bytes()) {
    refuse("{} overlaps {}: the result needs memory of its own", result_name, name);
  }
}

void Operands::check_result(const Shape& shape) const {
  check_tensor(*this, result_name, result, shape);
}

}  // namespace switchglu
