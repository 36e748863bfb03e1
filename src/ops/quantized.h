#pragma once

// Quantized weights as an operator's argument.

#include <string_view>

#include "formats/matrix.h"
#include "switchglu/quantize.h"

namespace switchglu {

/// The names that an operator's messages give the parts.
struct PartNames {
  std::string_view codes, scales = "scales", biases = "biases";
};

/// Affine scales are of `dtype`, if it is one that they may have.
Format format_of(const Quantization& config, DType dtype);

/// Returns `config` with the bits and group size that `parts` determine. The shapes tell only the
/// product of the two, so it refuses those that fit several formats. Shapes that fit no format
/// leave it as it is, for `check_parts` to refuse.
Quantization solve_format(const Quantized& parts, const Quantization& config);

/// Returns the factor that multiplies every weight.
float multiplier_of(const Quantization& config, const Format& format);

/// Returns the parts' shapes and types, for weights of `shape`.
MutableQuantized layout_of(const Shape& shape, const Format& format);

/// Refuses parts that differ from those.
void check_parts(const Quantized& parts, const PartNames& names, const Shape& shape,
                 const Format& format);

StoredMatrix stored_matrix(const Quantized& parts, const Quantization& config,
                           const Format& format);

/// Calls `visit(name, part)` for each that there is.
template <class Void, class Visit>
void for_each_part(const BasicQuantized<Void>& parts, const PartNames& names, const Visit& visit) {
  visit(names.codes, parts.codes);
  visit(names.scales, parts.scales);
  if (parts.biases) visit(names.biases, *parts.biases);
}

}  // namespace switchglu
