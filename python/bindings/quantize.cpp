#include "switchglu/quantize.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "arrays.h"
#include "layer/quantized.h"
#include "model/quantization_policy.h"

namespace switchglu::python {
namespace {

nb::list quantize_array(nb::handle w, std::optional<int> group_size, std::optional<int> bits,
                        const std::string& mode, std::optional<float> global_scale) {
  const Quantization how{mode, group_size, bits, global_scale};
  Arrays arrays;
  const TensorView weights = arrays.view("w", w);
  MutableQuantized parts = quantized_layout(weights.shape, weights.dtype, how);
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
  unlocked([&] { quantize(weights, parts, how, stream); });
  return results;
}

nb::object dequantize_array(nb::handle w_q, nb::handle scales, nb::handle biases,
                            std::optional<int> group_size, std::optional<int> bits,
                            const std::string& mode, std::optional<float> global_scale,
                            std::string_view dtype) {
  const Quantization how{mode, group_size, bits, global_scale};
  Arrays arrays;
  const Quantized parts{arrays.view("w_q", w_q), arrays.view("scales", scales),
                        arrays.optional_view("biases", biases)};
  const Arrays::Result w =
      arrays.result(dequantized_shape(parts, how), parse_dtype("dtype", dtype));
  void* stream = arrays.stream();
  unlocked([&] { dequantize(parts, w.view, how, stream); });
  return w.array;
}

/// The row length of `dequantize`'s result, from those of the codes and the scales.
std::int64_t dequantized_columns(std::int64_t words, std::int64_t groups,
                                 std::optional<int> group_size, std::optional<int> bits,
                                 const std::string& mode) {
  return dequantized_shape(
      {.codes = {.shape = {words}}, .scales = {.shape = {groups}}, .biases = {}},
      {mode, group_size, bits})[-1];
}

nb::tuple settle_format(std::optional<int> group_size, std::optional<int> bits,
                        const std::string& mode) {
  const Format format = format_of({mode, group_size, bits}, DType::kFloat32);
  return nb::make_tuple(format.group_size, format.info().bits, format.info().has_offsets,
                        to_string(storage_of(format.scale_type)));
}

/// The group size, the bits and the mode.
using FormatFields = std::tuple<int, int, std::string>;

Quantization to_quantization(const FormatFields& fields) {
  const auto& [group_size, bits, mode] = fields;
  return {mode, group_size, bits};
}

std::optional<FormatFields> policy_format(const FormatFields& requested, std::string_view family,
                                          std::string_view role, std::string_view name,
                                          std::int64_t columns) {
  const model::QuantizationPolicy policy(to_quantization(requested), family);
  const std::optional<Format> format =
      policy.format_for(model::parse_tensor_role(role), name, columns, DType::kFloat32);
  if (!format) return std::nullopt;
  return FormatFields{format->group_size, format->info().bits, format->info().mode};
}

void check_quantization_error(std::string_view name, const FormatFields& format,
                              std::string_view dtype, bool has_global_scale, double error) {
  model::check_quantization_error(name,
                                  format_of(to_quantization(format), parse_dtype("dtype", dtype)),
                                  has_global_scale, error);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  define(module, "quantize", quantize_array);
  define(module, "dequantize", dequantize_array);
  define(module, "settle_format", settle_format);
  define(module, "dequantized_columns", dequantized_columns);
  module.def("policy_format", policy_format);
  module.def("check_quantization_error", check_quantization_error);
}

}  // namespace switchglu::python
