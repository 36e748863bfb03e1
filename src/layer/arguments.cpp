#include "layer/arguments.h"

#include <cstdint>
#include <string_view>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

Shape without_last(const Shape& shape) {
  Shape leading;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) leading.push_back(shape[axis]);
  return leading;
}

Shape with_last(Shape shape, std::int64_t extent) {
  shape.push_back(extent);
  return shape;
}

template <class Void>
void check_tensor(std::string_view name, const BasicTensorView<Void>& tensor, const Shape& shape,
                  Device device) {
  if (tensor.shape != shape) {
    refuse("{} has shape {}: expected {}", name, to_string(tensor.shape), to_string(shape));
  }
  if (tensor.device != device) {
    refuse("{} is on {}, but the layer is on {}", name, to_string(tensor.device),
           to_string(device));
  }
  if (tensor.bytes() == 0) return;
  if (tensor.data == nullptr) refuse("{} has elements, but its data is null", name);
  if (!is_aligned(tensor.data, size_of(tensor.dtype))) {
    refuse("{} is not aligned to its {}-byte elements", name, size_of(tensor.dtype));
  }
}

/// Kernels write parts of the result while others still read the inputs.
void check_input(std::string_view name, const TensorView& input, const Shape& shape,
                 const MutableTensorView& y, Device device) {
  check_tensor(name, input, shape, device);
  const auto input_start = reinterpret_cast<std::uintptr_t>(input.data);
  const auto y_start = reinterpret_cast<std::uintptr_t>(y.data);
  if (input_start < y_start + y.bytes() && y_start < input_start + input.bytes()) {
    refuse("y overlaps {}: the result needs memory of its own", name);
  }
}

bool is_index(DType dtype) {
  return dtype == DType::kInt32 || dtype == DType::kUInt32 || dtype == DType::kInt64 ||
         dtype == DType::kUInt64;
}

}  // namespace

std::int64_t Arguments::tokens() const { return without_last(indices.shape).elements(); }

void check_arguments(const Arguments& arguments, const Signature& signature) {
  const auto& [x, indices, scores, y] = arguments;
  if (indices.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  if (!is_index(indices.dtype)) {
    refuse("indices is {}: expected 32- or 64-bit integers", to_string(indices.dtype));
  }
  if (scores && !is_float(scores->dtype)) {
    refuse("scores is {}: expected float32, float16 or bfloat16", to_string(scores->dtype));
  }
  if (y.dtype != x.dtype) {
    refuse("y is {}: expected {}, like x", to_string(y.dtype), to_string(x.dtype));
  }

  const Shape& pairs = indices.shape;
  const Shape tokens = without_last(pairs);
  const bool x_per_pair = signature.takes_x_per_pair && arguments.x_per_pair();
  const Shape x_shape = with_last(x_per_pair ? pairs : tokens, signature.in_features);
  if (x.shape != x_shape) {
    refuse("x has shape {}: expected {} for indices of shape {} and a layer of {} inputs",
           to_string(x.shape), to_string(x_shape), to_string(pairs), signature.in_features);
  }
  check_input("x", x, x_shape, y, signature.device);
  check_input("indices", indices, pairs, y, signature.device);
  if (scores) check_input("scores", *scores, pairs, y, signature.device);
  check_tensor("y", y, with_last(scores ? tokens : pairs, signature.out_features),
               signature.device);
}

}  // namespace switchglu
