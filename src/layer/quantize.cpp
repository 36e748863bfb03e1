#include "switchglu/quantize.h"

#include <cfloat>
#include <cmath>

#include "checkpoint/finite.h"
#include "core/refuse.h"
#include "formats/dequantizer.h"
#include "formats/quantizer.h"
#include "layer/backends.h"
#include "layer/operands.h"
#include "layer/quantized.h"

namespace switchglu {
namespace {

constexpr PartNames kNames{"w_q"};

/// The largest magnitude that a weight may have.
float reach_of(const Quantization& how, const Format& format) {
  const CodecInfo& codec = format.info();
  return codec.has_global_scale ? how.global_scale.value_or(codec.global_scale_divisor) : FLT_MAX;
}

void check_weights(const TensorView& w, float reach) {
  check_finite("w", w, w.dtype);
  for (std::int64_t i = 0, count = w.shape.elements(); reach < FLT_MAX && i < count; ++i) {
    if (const float value = read_float(w.data, w.dtype, i); std::abs(value) > reach) {
      refuse("w holds {} at element {}: expected at most {}, or a larger global_scale", value, i,
             reach);
    }
  }
}

void check_values(const Quantized& parts, const Format& format) {
  if (const auto type = format.info().code_type) check_finite(kNames.codes, parts.codes, *type);
  check_finite(kNames.scales, parts.scales, format.scale_type);
  if (parts.biases) check_finite(kNames.biases, *parts.biases, format.offset_type);
}

}  // namespace

MutableQuantized quantized_layout(const Shape& shape, DType dtype, const Quantization& how) {
  check_float("w", dtype);
  return layout_of(shape, format_of(how, dtype));
}

void quantize(const TensorView& w, const MutableQuantized& out, const Quantization& how,
              void* stream) {
  check_float("w", w.dtype);
  const Format format = format_of(how, w.dtype);
  check_parts({as_input(out.codes), as_input(out.scales),
               out.biases ? std::optional(as_input(*out.biases)) : std::nullopt},
              kNames, w.shape, format);
  for_each_part(out, kNames, [&](std::string_view name, const MutableTensorView& part) {
    const Operands operands{name, part, "w", w.device};
    operands.check_input("w", w);
    operands.check_result(part.shape);
  });
  const Backend& backend = backend_for(w.device);
  if (w.shape.elements() == 0) return;

  const float reach = reach_of(how, format);
  if (w.device.kind == Device::Kind::kCpu) check_weights(w, reach);
  backend.run(
      GroupsToQuantize{.format = format,
                       .global_scale = multiplier_of(how, format),
                       .reach = reach,
                       .count = out.scales.shape.elements(),
                       .weights = w.data,
                       .dtype = w.dtype,
                       .codes = static_cast<std::byte*>(out.codes.data),
                       .scales = static_cast<std::byte*>(out.scales.data),
                       .offsets = out.biases ? static_cast<std::byte*>(out.biases->data) : nullptr,
                       .stream = stream});
}

Shape dequantized_shape(const Quantized& quantized, const Quantization& how) {
  const Shape& groups = quantized.scales.shape;
  if (groups.rank() == 0) refuse("scales has shape []: expected [..., groups]");
  const Format format = format_of(solve_format(quantized, how), DType::kFloat32);
  return with_last(without_last(groups), groups[-1] * format.group_size);
}

void dequantize(const Quantized& quantized, const MutableTensorView& w, const Quantization& how,
                void* stream) {
  check_float("the result", w.dtype);
  const Shape shape = dequantized_shape(quantized, how);
  const Format format = format_of(solve_format(quantized, how), quantized.scales.dtype);
  check_parts(quantized, kNames, shape, format);
  const Operands operands{"w", w, kNames.codes, quantized.codes.device};
  for_each_part(quantized, kNames, [&](std::string_view name, const TensorView& part) {
    operands.check_input(name, part);
  });
  operands.check_result(shape);
  const Backend& backend = backend_for(w.device);
  if (shape.elements() == 0) return;

  if (w.device.kind == Device::Kind::kCpu) check_values(quantized, format);
  backend.run(GroupsToDequantize{.format = format,
                                 .stored = stored_matrix(quantized, how, format),
                                 .runs = shape.elements() / GroupsToDequantize::kRun,
                                 .weights = w.data,
                                 .dtype = w.dtype,
                                 .stream = stream});
}

}  // namespace switchglu
