#include "switchglu/quantize.h"

#include <cmath>

#include "checkpoint/finite.h"
#include "core/refuse.h"
#include "formats/make_format.h"
#include "formats/quantizer.h"
#include "formats/reference.h"
#include "layer/operands.h"

namespace switchglu {
namespace {

constexpr int kWordBits = 32;

void check_float(std::string_view name, DType dtype) {
  if (is_float(dtype)) return;
  refuse("{} is {}: expected float32, float16 or bfloat16", name, to_string(dtype));
}

/// Affine scales are of `dtype`.
Format format_of(const Quantization& how, DType dtype) {
  if (how.mode == "none") refuse("mode none is not a quantization");
  if (how.bits && *how.bits < 1) refuse("bits is {}: expected a number above 0", *how.bits);
  if (how.group_size && *how.group_size < 1) {
    refuse("group_size is {}: expected a number above 0", *how.group_size);
  }
  const Format format =
      make_format(how.mode, how.bits.value_or(0), how.group_size.value_or(0), dtype);
  if (const std::optional<float> scale = how.global_scale) {
    if (!format.info().has_global_scale) refuse("mode {} has no global_scale", how.mode);
    if (!std::isnormal(*scale / format.info().global_scale_divisor) || *scale < 0) {
      refuse("global_scale is {}: expected a finite number well above 0", *scale);
    }
  }
  return format;
}

/// What multiplies every weight.
float multiplier_of(const Quantization& how, const Format& format) {
  return how.global_scale ? *how.global_scale / format.info().global_scale_divisor : 1;
}

/// Checks each part against its `layout`, and then calls `check(name, part, shape)`.
template <class Void, class Check>
void check_parts(const BasicQuantized<Void>& parts, const MutableQuantized& layout,
                 const Quantization& how, const Check& check) {
  if (parts.biases.has_value() != layout.biases.has_value()) {
    refuse("mode {} {} biases", how.mode, layout.biases ? "needs" : "has no");
  }
  const auto one = [&](std::string_view name, const BasicTensorView<Void>& part,
                       const MutableTensorView& model) {
    if (part.dtype != model.dtype) {
      refuse("{} is {}: expected {} in mode {}", name, to_string(part.dtype),
             to_string(model.dtype), how.mode);
    }
    check(name, part, model.shape);
  };
  one("scales", parts.scales, layout.scales);
  one("w_q", parts.codes, layout.codes);
  if (parts.biases) one("biases", *parts.biases, layout.scales);
}

void check_reach(const TensorView& w, float most) {
  for (std::int64_t i = 0, count = w.shape.elements(); i < count; ++i) {
    if (const float value = read_float(w.data, w.dtype, i); std::abs(value) > most) {
      refuse("w holds {} at element {}: expected at most {}, or a larger global_scale", value, i,
             most);
    }
  }
}

constexpr std::string_view kOwner = "the quantizer";

}  // namespace

MutableQuantized quantized_layout(const Shape& shape, DType dtype, const Quantization& how) {
  check_float("w", dtype);
  const Format format = format_of(how, dtype);
  if (shape.rank() == 0 || shape[-1] % format.group_size != 0) {
    refuse("w has shape {}: expected a last dimension that divides into groups of {}",
           to_string(shape), format.group_size);
  }
  const Shape rows = without_last(shape);
  const MutableTensorView scales{
      .dtype = is_float(format.scale_type) ? format.scale_type : DType::kUInt8,
      .shape = with_last(rows, shape[-1] / format.group_size)};
  return {{.dtype = DType::kUInt32,
           .shape = with_last(rows, shape[-1] * format.info().bits / kWordBits)},
          scales,
          format.info().has_offsets ? std::optional(scales) : std::nullopt};
}

void quantize(const TensorView& w, const MutableQuantized& out, const Quantization& how) {
  check_parts(out, quantized_layout(w.shape, w.dtype, how), how,
              [&](std::string_view name, const MutableTensorView& part, const Shape& shape) {
                const Operands operands{name, part, kOwner, Device::cpu()};
                operands.check_input("w", w, w.shape);
                operands.check_result(shape);
              });
  check_finite("w", w, w.dtype);
  const Format format = format_of(how, w.dtype);
  if (format.info().has_global_scale) {
    check_reach(w, how.global_scale.value_or(format.info().global_scale_divisor));
  }
  quantize_groups({.format = format,
                   .global_scale = multiplier_of(how, format),
                   .count = out.scales.shape.elements(),
                   .weights = w.data,
                   .dtype = w.dtype,
                   .codes = static_cast<std::byte*>(out.codes.data),
                   .scales = static_cast<std::byte*>(out.scales.data),
                   .offsets = out.biases ? static_cast<std::byte*>(out.biases->data) : nullptr});
}

Shape dequantized_shape(const Quantized& quantized, const Quantization& how) {
  const Shape& groups = quantized.scales.shape;
  if (groups.rank() == 0) refuse("scales has shape []: expected [..., groups]");
  return with_last(without_last(groups), groups[-1] * format_of(how, DType::kFloat32).group_size);
}

void dequantize(const Quantized& quantized, const MutableTensorView& w, const Quantization& how) {
  check_float("the result", w.dtype);
  const Shape shape = dequantized_shape(quantized, how);
  const DType source = is_float(quantized.scales.dtype) ? quantized.scales.dtype : w.dtype;
  const Operands operands{"w", w, kOwner, Device::cpu()};
  check_parts(quantized, quantized_layout(shape, source, how), how,
              [&](std::string_view name, const TensorView& part, const Shape& expected) {
                operands.check_input(name, part, expected);
              });
  operands.check_result(shape);
  if (shape.elements() == 0) return;

  const Format format = format_of(how, source);
  if (const auto type = format.info().code_type) check_finite("w_q", quantized.codes, *type);
  check_finite("scales", quantized.scales, format.scale_type);
  if (quantized.biases) check_finite("biases", *quantized.biases, format.offset_type);
  const auto bytes = [](const TensorView& part) {
    return static_cast<const std::byte*>(part.data);
  };
  const StoredProjection stored{
      .spec = {format, 1, shape.elements() / shape[-1], shape[-1]},
      .experts = {{.codes = bytes(quantized.codes),
                   .scales = bytes(quantized.scales),
                   .offsets = quantized.biases ? bytes(*quantized.biases) : nullptr,
                   .global_scale = multiplier_of(how, format)}}};
  constexpr std::int64_t kWorthThreads = 1 << 15;
#pragma omp parallel for if (shape.elements() > kWorthThreads)
  for (std::int64_t row = 0; row < stored.spec.rows; ++row) {
    std::int64_t at = row * stored.spec.columns;
    for (const double value : reference::dequantize_row(stored, 0, row)) {
      write_float(w.data, w.dtype, at++, static_cast<float>(value));
    }
  }
}

}  // namespace switchglu
