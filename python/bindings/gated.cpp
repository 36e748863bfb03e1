#include "switchglu/gated.h"

#include "arrays.h"
#include "layer/operands.h"

namespace switchglu::python {
namespace {

nb::object forward(nb::handle gate_up, std::string_view activation, float alpha, float limit,
                   bool interleaved) {
  Arrays arrays;
  const TensorView input = arrays.view("gate_up", gate_up);
  // The library refuses a shape that has no halves.
  const Shape& shape = input.shape;
  const Arrays::Result y = arrays.result(
      shape.rank() == 0 ? shape : with_last(without_last(shape), shape[-1] / 2), input.dtype);
  const GateOptions options{interleaved, arrays.stream()};
  unlocked([&] {
    gated_activation({Activation::parse(activation), alpha, limit}, input, y.view, options);
  });
  return y.array;
}

nb::object backward(nb::handle gate_up, nb::handle y_gradient, std::string_view activation,
                    float alpha, float limit, bool interleaved) {
  Arrays arrays;
  const TensorView input = arrays.view("gate_up", gate_up);
  const TensorView given = arrays.view("y_gradient", y_gradient);
  const Arrays::Result gradient = arrays.result(input.shape, input.dtype);
  const GateOptions options{interleaved, arrays.stream()};
  unlocked([&] {
    gated_activation_backward({Activation::parse(activation), alpha, limit}, input, given,
                              gradient.view, options);
  });
  return gradient.array;
}

}  // namespace

void bind_gated(nb::module_& module) {
  define(module, "gated_activation", forward);
  define(module, "gated_activation_backward", backward);
}

}  // namespace switchglu::python
