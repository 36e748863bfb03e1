#include "formats/rearrange.h"

#include <algorithm>

#include "formats/make_format.h"
#include "formats/reference.h"

namespace switchglu {

std::array<StoredPart, 3> parts_of(const MatrixSpec& spec) {
  const auto groups = [&](std::size_t bytes) {
    return spec.groups() * static_cast<std::int64_t>(bytes);
  };
  return {{{&StoredMatrix::codes, spec.row_bytes()},
           {&StoredMatrix::scales, groups(spec.format.scale_bytes())},
           {&StoredMatrix::offsets, groups(spec.format.offset_bytes())}}};
}

bool can_stack(std::span<const StoredProjection> matrices) {
  const StoredProjection& first = matrices.front();
  return std::ranges::all_of(matrices, [&](const StoredProjection& matrix) {
    return matrix.spec.format == first.spec.format &&
           matrix.experts[0].global_scale == first.experts[0].global_scale;
  });
}

StoredProjection stack(std::span<const StoredProjection> matrices) {
  StoredProjection stacked{matrices.front().spec,
                           {{.global_scale = matrices.front().experts[0].global_scale}}};
  MatrixSpec& spec = stacked.spec;
  for (const StoredProjection& matrix : matrices.subspan(1)) {
    spec.rows += matrix.spec.rows;
    spec.has_bias |= matrix.spec.has_bias;
  }

  for (const auto& [part, row_bytes] : parts_of(spec)) {
    std::byte* to = stacked.add_storage(spec.rows * row_bytes);
    stacked.experts[0].*part = to;
    for (const StoredProjection& matrix : matrices) {
      to = std::copy_n(matrix.experts[0].*part, matrix.spec.rows * row_bytes, to);
    }
  }
  if (!spec.has_bias) return stacked;
  std::byte* bias = stacked.add_storage(spec.rows * 4);
  stacked.experts[0].bias = bias;
  std::int64_t at = 0;
  for (const StoredProjection& matrix : matrices) {
    for (std::int64_t row = 0; row < matrix.spec.rows; ++row) {
      write_float(
          bias, DType::kFloat32, at++,
          matrix.spec.has_bias ? read_float(matrix.experts[0].bias, matrix.bias_type, row) : 0);
    }
  }
  return stacked;
}

StoredProjection in_float32(const StoredProjection& matrix) {
  StoredProjection floats = matrix;
  floats.spec.format = make_format("none", 0, 0, DType::kFloat32);
  std::byte* values = floats.add_storage(floats.spec.expert_bytes());
  floats.experts = {{.codes = values, .bias = matrix.experts[0].bias}};
  for (std::int64_t row = 0, at = 0; row < matrix.spec.rows; ++row) {
    for (const double value : reference::dequantize_row(matrix, 0, row)) {
      write_float(values, DType::kFloat32, at++, static_cast<float>(value));
    }
  }
  return floats;
}

/// A slice is some rows of gate and up, which stay where they are, and some columns of down.
void append_slices(StoredGlu& layer, const StoredGlu& wide, int count) {
  const GluSpec spec = layer.spec();
  const auto append_rows = [&](StoredProjection& to, const StoredProjection& from) {
    for (int slice = 0; slice < count; ++slice) {
      to.experts.push_back(from.experts[0].from_row(from.spec, slice * spec.width()));
    }
    to.storage.insert(to.storage.end(), from.storage.begin(), from.storage.end());
  };
  append_rows(layer.gate, wide.gate);
  append_rows(layer.up, wide.up);

  const StoredMatrix& down = wide.down.experts[0];
  for (int slice = 0; slice < count; ++slice) {
    StoredMatrix columns{.global_scale = down.global_scale};
    for (const auto& [part, row_bytes] : parts_of(spec.down)) {
      std::byte* to = layer.down.add_storage(spec.hidden() * row_bytes);
      columns.*part = to;
      for (std::int64_t row = 0; row < spec.hidden(); ++row) {
        to = std::copy_n(down.*part + (row * count + slice) * row_bytes, row_bytes, to);
      }
    }
    layer.down.experts.push_back(columns);
  }
  for (StoredProjection* projection : {&layer.gate, &layer.up, &layer.down}) {
    projection->spec.experts += count;
  }
}

}  // namespace switchglu
