#include <fmt/ranges.h>

#include <cfloat>
#include <cmath>
#include <string>
#include <vector>

#include "core/refuse.h"
#include "formats/quantizer.h"
#include "ops/backend.h"
#include "ops/operands.h"
#include "ops/quantized.h"
#include "ops/scale_range.h"

namespace switchglu {

namespace {

constexpr PartNames kNames{"w_q"};

/// Returns the largest magnitude that a weight may have.
float max_weight_of(const Quantization& config, const Format& format) {
  const CodecInfo& codec = format.info();
  return codec.has_global_scale ? config.global_scale.value_or(codec.global_scale_divisor)
                                : FLT_MAX;
}

void check_weights(const TensorView& w, float max_weight) {
  check_finite("w", w, w.dtype);
  for (std::int64_t i = 0, count = w.shape.elements(); max_weight < FLT_MAX && i < count; ++i) {
    if (const float value = read_float(w.data, w.dtype, i); std::abs(value) > max_weight) {
      refuse("w holds {} at element {}: expected at most {}, or a larger global_scale", value, i,
             max_weight);
    }
  }
}

void check_values(const Quantized& parts, const Format& format) {
  if (const auto type = format.info().code_type) check_finite(kNames.codes, parts.codes, *type);
  check_finite(kNames.scales, parts.scales, format.scale_type);
  if (parts.biases) check_finite(kNames.biases, *parts.biases, format.offset_type);
}

}  // namespace

MutableQuantized quantized_layout(const Shape& shape, DType dtype, const Quantization& config) {
  check_float("w", dtype);
  return layout_of(shape, format_of(config, dtype));
}

void quantize(const TensorView& w, const MutableQuantized& out, const Quantization& config,
              void* stream) {
  check_float("w", w.dtype);
  const Format format = format_of(config, w.dtype);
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

  const float max_weight = max_weight_of(config, format);
  if (w.device.kind == Device::Kind::kCpu) check_weights(w, max_weight);
  backend.run(Quantize{.format = format,
                       .global_scale = multiplier_of(config, format),
                       .max_weight = max_weight,
                       .count = out.scales.shape.elements(),
                       .weights = w.data,
                       .dtype = w.dtype,
                       .codes = static_cast<std::byte*>(out.codes.data),
                       .scales = static_cast<std::byte*>(out.scales.data),
                       .offsets = out.biases ? static_cast<std::byte*>(out.biases->data) : nullptr},
              {stream});
}

Shape dequantized_shape(const Quantized& quantized, const Quantization& config) {
  const Shape& groups = quantized.scales.shape;
  if (groups.rank() == 0) refuse("scales has shape []: expected [..., groups]");
  const Format format = format_of(solve_format(quantized, config), DType::kFloat32);
  return with_last(without_last(groups), groups[-1] * format.group_size);
}

void dequantize(const Quantized& quantized, const MutableTensorView& w, const Quantization& config,
                void* stream) {
  check_float("the result", w.dtype);
  const Shape shape = dequantized_shape(quantized, config);
  const Format format = format_of(solve_format(quantized, config), quantized.scales.dtype);
  check_parts(quantized, kNames, shape, format);
  const Operands operands{"w", w, kNames.codes, quantized.codes.device};
  for_each_part(quantized, kNames, [&](std::string_view name, const TensorView& part) {
    operands.check_input(name, part);
  });
  operands.check_result(shape);
  const Backend& backend = backend_for(w.device);
  if (shape.elements() == 0) return;

  if (w.device.kind == Device::Kind::kCpu) check_values(quantized, format);
  backend.run(Dequantize{.format = format,
                         .stored = stored_matrix(quantized, config, format),
                         .vectors = shape.elements() / Dequantize::kVector,
                         .weights = w.data,
                         .dtype = w.dtype},
              {stream});
}

Format format_of(const Quantization& config, DType dtype) {
  if (config.mode == "none") refuse("mode none is not a quantization");
  if (config.bits && *config.bits < 1)
    refuse("bits is {}: expected a number above 0", *config.bits);
  if (config.group_size && *config.group_size < 1) {
    refuse("group_size is {}: expected a number above 0", *config.group_size);
  }
  const Format format =
      make_format(config.mode, config.bits.value_or(0), config.group_size.value_or(0), dtype);
  if (!format.info().has_unpacked_ops) refuse("mode {} is only for packed layers", config.mode);
  if (const std::optional<float> scale = config.global_scale) {
    if (!format.info().has_global_scale) refuse("mode {} has no global_scale", config.mode);
    if (!std::isnormal(*scale / format.info().global_scale_divisor) || *scale < 0) {
      refuse("global_scale is {}: expected a finite number well above 0", *scale);
    }
  }
  return format;
}

Quantization solve_format(const Quantized& parts, const Quantization& config) {
  if ((config.bits && config.group_size) || parts.codes.shape.rank() == 0 ||
      parts.scales.shape.rank() == 0) {
    return config;
  }
  Quantization solved = config;
  std::vector<std::string> fits;
  for (const CodecInfo& codec : codecs()) {
    if (!codec.has_unpacked_ops) continue;
    if (codec.mode != config.mode || codec.bits != config.bits.value_or(codec.bits)) continue;
    for (const int group_size : codec.group_sizes) {
      if (group_size != config.group_size.value_or(group_size) ||
          parts.scales.shape[-1] * group_size * codec.bits != parts.codes.shape[-1] * kWordBits) {
        continue;
      }
      solved.bits = codec.bits;
      solved.group_size = group_size;
      fits.push_back(fmt::format("{} bits in groups of {}", codec.bits, group_size));
    }
  }
  if (fits.size() > 1) {
    refuse(
        "the format is ambiguous: codes of shape {} with scales of shape {} may be {}. Give bits "
        "or group_size",
        to_string(parts.codes.shape), to_string(parts.scales.shape), fmt::join(fits, ", or "));
  }
  return solved;
}

float multiplier_of(const Quantization& config, const Format& format) {
  return config.global_scale ? *config.global_scale / format.info().global_scale_divisor : 1;
}

MutableQuantized layout_of(const Shape& shape, const Format& format) {
  if (shape.rank() == 0 || shape[-1] % format.group_size != 0) {
    refuse("w has shape {}: expected a last dimension that divides into groups of {}",
           to_string(shape), format.group_size);
  }
  const Shape rows = without_last(shape);
  const MutableTensorView scales{.dtype = storage_of(format.scale_type),
                                 .shape = with_last(rows, shape[-1] / format.group_size)};
  return {{.dtype = DType::kUInt32,
           .shape = with_last(rows, shape[-1] * format.info().bits / kWordBits)},
          scales,
          format.info().has_offsets ? std::optional(scales) : std::nullopt};
}

void check_parts(const Quantized& parts, const PartNames& names, const Shape& shape,
                 const Format& format) {
  const std::string_view mode = format.info().mode;
  const MutableQuantized layout = layout_of(shape, format);
  if (parts.biases.has_value() != layout.biases.has_value()) {
    refuse("mode {} {} {}: check that it is the weights' mode", mode,
           layout.biases ? "needs" : "has no", names.biases);
  }
  const auto check = [&](std::string_view name, const TensorView& part,
                         const MutableTensorView& model, DType synonym) {
    if (part.dtype != model.dtype && part.dtype != synonym) {
      refuse("{} is {}: expected {} in mode {}", name, to_string(part.dtype),
             to_string(model.dtype), mode);
    }
    if (part.shape != model.shape) {
      refuse("{} has shape {}: expected {} for {} bits in groups of {}", name,
             to_string(part.shape), to_string(model.shape), format.info().bits, format.group_size);
    }
  };
  check(names.scales, parts.scales, layout.scales, format.scale_type);
  check(names.codes, parts.codes, layout.codes, DType::kInt32);
  if (parts.biases) check(names.biases, *parts.biases, layout.scales, format.scale_type);
}

StoredMatrix stored_matrix(const Quantized& parts, const Quantization& config,
                           const Format& format) {
  const auto bytes = [](const TensorView& part) {
    return static_cast<const std::byte*>(part.data);
  };
  return {.codes = bytes(parts.codes),
          .scales = bytes(parts.scales),
          .offsets = parts.biases ? bytes(*parts.biases) : nullptr,
          .global_scale = multiplier_of(config, format)};
}

}  // namespace switchglu
