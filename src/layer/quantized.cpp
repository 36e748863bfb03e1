#include "layer/quantized.h"

#include <fmt/ranges.h>

#include <cmath>
#include <string>
#include <vector>

#include "core/refuse.h"
#include "formats/make_format.h"
#include "layer/operands.h"

namespace switchglu {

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

Quantization solve_format(const Quantized& parts, const Quantization& how) {
  if ((how.bits && how.group_size) || parts.codes.shape.rank() == 0 ||
      parts.scales.shape.rank() == 0) {
    return how;
  }
  Quantization solved = how;
  std::vector<std::string> fits;
  for (const CodecInfo& codec : codecs()) {
    if (codec.mode != how.mode || codec.bits != how.bits.value_or(codec.bits)) continue;
    for (const int group_size : codec.group_sizes) {
      if (group_size != how.group_size.value_or(group_size) ||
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

float multiplier_of(const Quantization& how, const Format& format) {
  return how.global_scale ? *how.global_scale / format.info().global_scale_divisor : 1;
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

StoredMatrix stored_matrix(const Quantized& parts, const Quantization& how, const Format& format) {
  const auto bytes = [](const TensorView& part) {
    return static_cast<const std::byte*>(part.data);
  };
  return {.codes = bytes(parts.codes),
          .scales = bytes(parts.scales),
          .offsets = parts.biases ? bytes(*parts.biases) : nullptr,
          .global_scale = multiplier_of(how, format)};
}

}  // namespace switchglu
