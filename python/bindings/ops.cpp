// The operators on plain arrays: gated activations, MLX's gather operators, and quantizing.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "arrays.h"
#include "ops/operands.h"
#include "ops/quantized.h"
#include "switchglu/gated.h"
#include "switchglu/gather.h"
#include "switchglu/quantize.h"

namespace switchglu::python {
namespace {

nb::any activate(nb::handle gate_up, std::string_view activation, float alpha, float limit,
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

nb::any activate_backward(nb::handle gate_up, nb::handle y_gradient, std::string_view activation,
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

constexpr auto kIndices = Arrays::Role::kIndices;

template <class Op>
nb::any multiply(Arrays& arrays, const Op& op,
                 void (*run)(const Op&, const MutableTensorView&, const Context&, const Options&)) {
  const Needs needed = needs(op);
  const Arrays::Result y = arrays.result(needed.shape, op.x.dtype);
  const Context context = arrays.context(needed.workspace_bytes);
  const Options options = Options::from_environment();
  unlocked([&] { run(op, y.view, context, options); });
  return y.array;
}

nb::any qmm(nb::handle x, nb::handle w, nb::handle scales, nb::handle biases,
            nb::handle lhs_indices, nb::handle rhs_indices, std::optional<int> group_size,
            std::optional<int> bits, const std::string& mode, std::optional<float> global_scale) {
  Arrays arrays;
  const GatherQmm op{.x = arrays.view("x", x),
                     .w = {arrays.view("w", w), arrays.view("scales", scales),
                           arrays.optional_view("biases", biases)},
                     .how = Quantization{mode, group_size, bits, global_scale},
                     .lhs_indices = arrays.optional_view("lhs_indices", lhs_indices, kIndices),
                     .rhs_indices = arrays.optional_view("rhs_indices", rhs_indices, kIndices)};
  return multiply(arrays, op, gather_qmm);
}

nb::any fused_gate(nb::handle x, nb::handle gate_w, nb::handle gate_s, nb::handle gate_b,
                   nb::handle indices, nb::handle x_up, std::optional<int> group_size,
                   std::optional<int> bits, const std::string& mode,
                   std::optional<float> global_scale) {
  Arrays arrays;
  const FusedGate op{.x = arrays.view("x", x),
                     .gate = {arrays.view("gate_w", gate_w), arrays.view("gate_s", gate_s),
                              arrays.optional_view("gate_b", gate_b)},
                     .indices = arrays.view("indices", indices, kIndices),
                     .x_up = arrays.view("x_up", x_up),
                     .how = Quantization{mode, group_size, bits, global_scale}};
  return multiply(arrays, op, fused_gate_qmv_silu_mul);
}

nb::tuple sort(nb::handle x, nb::handle indices) {
  Arrays arrays;
  const GatherSort pairs{arrays.view("x", x), arrays.view("indices", indices, kIndices)};
  const Needs needed = needs(pairs);
  const Arrays::Result rows = arrays.result(needed.shape, pairs.x.dtype);
  const Arrays::Result ids = arrays.result({needed.shape[0]}, pairs.indices.dtype);
  const Arrays::Result places = arrays.result({needed.shape[0]}, DType::kInt32);
  const Context context = arrays.context(needed.workspace_bytes);
  unlocked([&] { gather_sort(pairs, {rows.view, ids.view, places.view}, context); });
  return nb::make_tuple(rows.array, ids.array, places.array);
}

nb::any unsort(nb::handle x, nb::handle inv_order) {
  Arrays arrays;
  const TensorView rows = arrays.view("x", x);
  const TensorView places = arrays.view("inv_order", inv_order, kIndices);
  const Arrays::Result y = arrays.result(unsorted_shape(rows.shape, places.shape), rows.dtype);
  void* stream = arrays.stream();
  unlocked([&] { scatter_unsort(rows, places, y.view, stream); });
  return y.array;
}

nb::list quantize_array(nb::handle w, std::optional<int> group_size, std::optional<int> bits,
                        const std::string& mode, std::optional<float> global_scale) {
  const Quantization config{mode, group_size, bits, global_scale};
  Arrays arrays;
  const TensorView weights = arrays.view("w", w);
  MutableQuantized parts = quantized_layout(weights.shape, weights.dtype, config);
  nb::list results;
  const auto allocate = [&](MutableTensorView& part) {
    const Arrays::Result result = arrays.result(part.shape, part.dtype);
    part = result.view;
    results.append(result.array);
  };
  allocate(parts.codes);
  allocate(parts.scales);
  if (parts.biases) allocate(*parts.biases);
  void* stream = arrays.stream();
  unlocked([&] { quantize(weights, parts, config, stream); });
  return results;
}

nb::any dequantize_array(nb::handle w_q, nb::handle scales, nb::handle biases,
                         std::optional<int> group_size, std::optional<int> bits,
                         const std::string& mode, std::optional<float> global_scale,
                         std::string_view dtype) {
  const Quantization config{mode, group_size, bits, global_scale};
  Arrays arrays;
  const Quantized parts{arrays.view("w_q", w_q), arrays.view("scales", scales),
                        arrays.optional_view("biases", biases)};
  const Arrays::Result w =
      arrays.result(dequantized_shape(parts, config), parse_dtype("dtype", dtype));
  void* stream = arrays.stream();
  unlocked([&] { dequantize(parts, w.view, config, stream); });
  return w.array;
}

/// Returns the row length of `dequantize`'s result, from those of the codes and the scales.
std::int64_t dequantized_columns(std::int64_t words, std::int64_t groups,
                                 std::optional<int> group_size, std::optional<int> bits,
                                 const std::string& mode) {
  return dequantized_shape(
      {.codes = {.shape = {words}}, .scales = {.shape = {groups}}, .biases = {}},
      {mode, group_size, bits})[-1];
}

nb::tuple resolve_format(std::optional<int> group_size, std::optional<int> bits,
                         const std::string& mode) {
  const Format format = format_of({mode, group_size, bits}, DType::kFloat32);
  return nb::make_tuple(format.group_size, format.info().bits, format.info().has_offsets,
                        to_string(storage_of(format.scale_type)));
}

}  // namespace

void bind_ops(nb::module_& module) {
  define(module, "gated_activation", activate);
  define(module, "gated_activation_backward", activate_backward);
  define(module, "gather_qmm", qmm);
  define(module, "fused_gate_qmv_silu_mul", fused_gate);
  define(module, "gather_sort", sort);
  define(module, "scatter_unsort", unsort);
  define(module, "quantize", quantize_array);
  define(module, "dequantize", dequantize_array);
  define(module, "resolve_format", resolve_format);
  define(module, "dequantized_columns", dequantized_columns);
}

}  // namespace switchglu::python
