#include "checkpoint/importers/block_scales.h"

#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {
namespace {

/// How many scales there are along each of a matrix's two axes, as it is stored.
std::array<std::int64_t, 2> grid_of(const Part& scales, const Part& weight, bool is_transposed) {
  if (scales->shape.elements() == 1) return {1, 1};
  const bool is_stack = weight->shape.rank() == 3;
  const auto extents = std::span(scales->shape).subspan(is_stack ? 1 : 0);
  const std::int64_t rows = weight->shape[is_transposed ? -1 : -2];
  if (!is_stack || scales->shape[0] == weight->shape[0]) {
    if (extents.empty()) return {1, 1};
    if (extents.size() == 1 && (extents[0] == 1 || extents[0] == rows)) {
      return {is_transposed ? 1 : extents[0], is_transposed ? extents[0] : 1};
    }
    if (extents.size() == 2) return {extents[0], extents[1]};
    // ModelOpt keeps the axes that it reduced.
    if (extents.size() == 4 && extents[1] == 1 && extents[3] == 1) return {extents[0], extents[2]};
  }
  refuse("{} has shape {}: expected a scale for each block, row or matrix of {}, of shape {}",
         scales.name, to_string(scales->shape), weight.name, to_string(weight->shape));
}

}  // namespace

BlockScales::BlockScales(Part scales, const Part& weight, bool is_transposed, const Scheme& scheme)
    : scales_(std::move(scales)),
      matrices_(weight->shape.rank() == 3 ? Shape{weight->shape[0]} : Shape{}),
      columns_(weight->shape[is_transposed ? -2 : -1]),
      divides_(scheme.scales_divide) {
  if (scales_ && scales_->dtype == DType::kUInt8) {
    scales_.tensor = TensorView{scales_->data, DType::kE8M0, scales_->shape};
  }
  require(scales_, {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE8M0},
          scales_ ? scales_->shape.rank() : 0);
  const auto [outer, inner] = grid_of(scales_, weight, is_transposed);
  block_rows_ = solve_block(weight->shape[-2], outer, scheme.block_rows, scales_, weight);
  block_columns_ = solve_block(weight->shape[-1], inner, scheme.block_columns, scales_, weight);
  matrix_step_ = scales_->shape.elements() == 1 ? 0 : outer * inner;
  row_step_ = inner;
  column_step_ = 1;
  if (is_transposed) {
    std::swap(block_rows_, block_columns_);
    std::swap(row_step_, column_step_);
  }
}

bool BlockScales::is_microscaled() const {
  constexpr int kGroup = Mxfp8::kGroupSizes.front();
  return scales_->dtype == DType::kE8M0 && !divides_ && block_rows_ == 1 &&
         block_columns_ == kGroup && columns_ % kGroup == 0 && scales_->shape.rank() == 2;
}

Part BlockScales::spread(const Rows& rows) const {
  Shape shape = matrices_;
  shape.push_back(rows.count);
  const auto scale = [*this, rows](std::int64_t matrix, std::int64_t row, std::int64_t block) {
    const std::int64_t band = (rows.first + row * rows.step) / block_rows_;
    const float stored =
        read_float(scales_->data, scales_->dtype,
                   matrix * matrix_step_ + band * row_step_ + block * column_step_);
    // An infinite divisor must not pass as a scale of 0.
    return divides_ && std::isfinite(stored) ? 1 / stored : stored;
  };
  return Groups(shape, columns_, block_columns_, scales_)
      .spread(scales_.name, DType::kFloat32, scale);
}

}  // namespace switchglu::importers
