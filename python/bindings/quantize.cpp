#include "switchglu/quantize.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <utility>

#include "bindings.h"

namespace switchglu::python {
namespace {

using nb::literals::operator""_a;

nb::tuple to_tuple(const Shape& shape) {
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return nb::tuple(extents);
}

/// Two views, or three with biases.
template <class Void>
BasicQuantized<Void> to_parts(const nb::list& views) {
  const auto part = [&](std::string_view name, std::size_t index) {
    return to_tensor<Void>(name, nb::cast<nb::tuple>(views[index]));
  };
  return {part("w_q", 0), part("scales", 1),
          views.size() > 2 ? std::optional(part("biases", 2)) : std::nullopt};
}

nb::list layout(const Quantization& how, const nb::tuple& w) {
  const TensorView weights = to_tensor("w", w);
  const MutableQuantized parts = quantized_layout(weights.shape, weights.dtype, how);
  nb::list list;
  const auto add = [&](const MutableTensorView& part) {
    list.append(nb::make_tuple(to_tuple(part.shape), to_string(part.dtype)));
  };
  add(parts.codes);
  add(parts.scales);
  if (parts.biases) add(*parts.biases);
  return list;
}

void quantize_into(const Quantization& how, const nb::tuple& w, const nb::list& out) {
  const TensorView weights = to_tensor("w", w);
  const MutableQuantized parts = to_parts<void>(out);
  const nb::gil_scoped_release unlocked;
  quantize(weights, parts, how);
}

void dequantize_into(const Quantization& how, const nb::list& quantized, const nb::tuple& w) {
  const Quantized parts = to_parts<const void>(quantized);
  const MutableTensorView weights = to_tensor<void>("the result", w);
  const nb::gil_scoped_release unlocked;
  dequantize(parts, weights, how);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  nb::class_<Quantization>(module, "Quantization")
      .def(
          "__init__",
          [](Quantization* self, std::string mode, std::optional<int> group_size,
             std::optional<int> bits, std::optional<float> global_scale) {
            new (self) Quantization{std::move(mode), group_size, bits, global_scale};
          },
          "mode"_a, "group_size"_a.none(), "bits"_a.none(), "global_scale"_a.none())
      .def("layout", layout)
      .def("quantize", quantize_into)
      .def("dequantized_shape",
           [](const Quantization& how, const nb::list& quantized) {
             return to_tuple(dequantized_shape(to_parts<const void>(quantized), how));
           })
      .def("dequantize", dequantize_into);
}

}  // namespace switchglu::python
