#include "layer/block_weights.h"

#include <algorithm>

#include "backend/backend.h"
#include "core/arithmetic.h"
#include "formats/make_format.h"
#include "formats/reference.h"

namespace switchglu {
namespace {

/// The bytes of one row's codes, scales and offsets, each with the member that points at them.
auto parts_of(const MatrixSpec& spec) {
  using Part = std::pair<const std::byte * StoredMatrix::*, std::int64_t>;
  const auto groups = [&](std::size_t bytes) {
    return spec.groups() * static_cast<std::int64_t>(bytes);
  };
  return std::array{Part{&StoredMatrix::codes, spec.row_bytes()},
                    Part{&StoredMatrix::scales, groups(spec.format.scale_bytes())},
                    Part{&StoredMatrix::offsets, groups(spec.format.offset_bytes())}};
}

bool are_alike(const StoredProjection& a, const StoredProjection& b) {
  return a.spec.format == b.spec.format && a.rows_per_scale == 1 && b.rows_per_scale == 1;
}

/// How many experts the shared one folds into, or 0.
int slices_of(const StoredBlock& block, const StoredGlu& shared) {
  const StoredGlu& experts = block.experts;
  const auto joins = [](const StoredProjection& a, const StoredProjection& b) {
    return are_alike(a, b) && !a.spec.has_bias && !b.spec.has_bias;
  };
  const std::int64_t width = experts.spec().width();
  const std::int64_t slices = shared.spec().width() / width;
  const bool folds = joins(shared.gate, experts.gate) && joins(shared.up, experts.up) &&
                     joins(shared.down, experts.down) && slices * width == shared.spec().width() &&
                     block.rule.top_k + slices <= kMaxTopK &&
                     experts.spec().experts() + slices <= kMaxExperts;
  return folds ? static_cast<int>(slices) : 0;
}

}  // namespace

BlockWeights::BlockWeights(const StoredBlock& block) : experts(block.experts) {
  std::vector<StoredProjection> rows{block.router};
  if (block.shared_gate) rows.push_back(*block.shared_gate);
  if (!are_alike(rows.front(), rows.back()) ||
      rows.front().experts[0].global_scale != rows.back().experts[0].global_scale) {
    for (StoredProjection& matrix : rows) matrix = in_float32(matrix);
  }
  router = stack(rows);

  if (!block.shared) return;
  shared = {.first = static_cast<int>(experts.spec().experts()),
            .count = slices_of(block, *block.shared),
            .is_gated = block.shared_gate.has_value()};
  if (shared.count > 0) {
    fold(*block.shared);
  } else {
    apart = block.shared;
    shared.first = 0;
    shared.count = 1;
  }
}

std::byte* BlockWeights::zeros(std::int64_t bytes) { return storage_.emplace_back(bytes).data(); }

StoredProjection BlockWeights::in_float32(const StoredProjection& matrix) {
  MatrixSpec spec = matrix.spec;
  spec.format = make_format("none", 0, 0, DType::kFloat32);
  std::byte* values = zeros(spec.expert_bytes());
  for (std::int64_t row = 0, at = 0; row < spec.rows; ++row) {
    for (const double value : reference::dequantize_row(matrix, 0, row)) {
      write_float(values, DType::kFloat32, at++, static_cast<float>(value));
    }
  }
  return {spec, {{.codes = values, .bias = matrix.experts[0].bias}}, matrix.bias_type};
}

/// One above the other, and then rows of zeros.
StoredProjection BlockWeights::stack(const std::vector<StoredProjection>& matrices) {
  MatrixSpec spec = matrices.front().spec;
  spec.rows = 0;
  for (const StoredProjection& matrix : matrices) {
    spec.rows += matrix.spec.rows;
    spec.has_bias |= matrix.spec.has_bias;
  }
  spec.rows = round_up(spec.rows, kLogitGranule);

  StoredMatrix stacked{.global_scale = matrices.front().experts[0].global_scale};
  for (const auto& [part, row_bytes] : parts_of(spec)) {
    std::byte* to = zeros(spec.rows * row_bytes);
    stacked.*part = to;
    for (const StoredProjection& matrix : matrices) {
      to = std::copy_n(matrix.experts[0].*part, matrix.spec.rows * row_bytes, to);
    }
  }
  if (spec.has_bias) {
    std::byte* bias = zeros(spec.rows * 4);
    stacked.bias = bias;
    std::int64_t at = 0;
    for (const StoredProjection& matrix : matrices) {
      for (std::int64_t row = 0; row < matrix.spec.rows; ++row, ++at) {
        if (!matrix.spec.has_bias) continue;
        write_float(bias, DType::kFloat32, at,
                    read_float(matrix.experts[0].bias, matrix.bias_type, row));
      }
    }
  }
  return {spec, {stacked}};
}

/// A slice is some rows of gate and up, which stay where they are, and some columns of down.
void BlockWeights::fold(const StoredGlu& expert) {
  const GluSpec spec = experts.spec();
  const auto append = [](StoredProjection& projection, const StoredMatrix& matrix) {
    projection.experts.push_back(matrix);
    ++projection.spec.experts;
  };
  const StoredMatrix& down = expert.down.experts[0];
  for (int slice = 0; slice < shared.count; ++slice) {
    append(experts.gate, expert.gate.experts[0].from_row(spec.gate, slice * spec.width()));
    append(experts.up, expert.up.experts[0].from_row(spec.up, slice * spec.width()));
    StoredMatrix columns{.global_scale = down.global_scale};
    for (const auto& [part, row_bytes] : parts_of(spec.down)) {
      std::byte* to = zeros(spec.hidden() * row_bytes);
      columns.*part = to;
      for (std::int64_t row = 0; row < spec.hidden(); ++row) {
        to = std::copy_n(down.*part + (row * shared.count + slice) * row_bytes, row_bytes, to);
      }
    }
    append(experts.down, columns);
  }
}

}  // namespace switchglu
