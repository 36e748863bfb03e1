#include "layer/operands.h"

#include "core/arithmetic.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

template <class Void>
void check_tensor(const Operands& operands, std::string_view name,
                  const BasicTensorView<Void>& tensor, const Shape& shape) {
  if (tensor.shape != shape) {
    refuse("{} has shape {}: expected {}", name, to_string(tensor.shape), to_string(shape));
  }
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
