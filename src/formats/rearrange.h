#pragma once

// Stored matrices, joined and cut. Only `in_float32` changes a format.

#include <array>
#include <span>

#include "formats/stored.h"

namespace switchglu {

struct StoredPart {
  const std::byte* StoredMatrix::* member;
  std::int64_t row_bytes;
};

/// Codes, scales and offsets.
std::array<StoredPart, 3> parts_of(const MatrixSpec& spec);

/// Whether lone matrices with as many columns can be stacked.
bool can_stack(std::span<const StoredProjection> matrices);
/// One above the other.
StoredProjection stack(std::span<const StoredProjection> matrices);

/// A lone matrix, dequantized.
StoredProjection in_float32(const StoredProjection& matrix);

/// Appends `count` experts to `layer`, whose sum is the lone expert `wide`. That has their formats,
/// `count` times their width, and no learned biases.
void append_slices(StoredGlu& layer, const StoredGlu& wide, int count);

}  // namespace switchglu
