#include "switchglu/gated.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <bit>

#include "bindings.h"

namespace switchglu::python {
namespace {

using nb::literals::operator""_a;

void gate(std::string_view activation, float alpha, float limit, bool interleaved,
          const nb::tuple& gate_up, const std::optional<nb::tuple>& y_gradient,
          const nb::tuple& out, std::uintptr_t stream) {
  const Activation parsed{Activation::parse(activation), alpha, limit};
  const TensorView input = to_tensor("gate_up", gate_up);
  const MutableTensorView result = to_tensor<void>("gate_up", out);
  const GateOptions options{interleaved, std::bit_cast<void*>(stream)};
  const auto gradient =
      y_gradient ? std::optional(to_tensor("y_gradient", *y_gradient)) : std::nullopt;
  const nb::gil_scoped_release unlocked;
  if (gradient) {
    gated_activation_backward(parsed, input, *gradient, result, options);
  } else {
    gated_activation(parsed, input, result, options);
  }
}

}  // namespace

void bind_gated(nb::module_& module) {
  module.def("gate", gate, "activation"_a, "alpha"_a, "limit"_a, "interleaved"_a, "gate_up"_a,
             "y_gradient"_a.none(), "out"_a, "stream"_a);
}

}  // namespace switchglu::python
