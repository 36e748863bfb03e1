#pragma once

#include <cstdint>
#include <utility>

#include "checkpoint/importers/source.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {

/// Integer codes whose weights are scale * (code - zero).
struct ZeroPoints {
  Part codes;  ///< in MLX's layout
  std::int64_t columns;
  Part scales;  ///< [rows, blocks] or transposed, or one for all
  bool is_transposed;
  /// Whether every zero is a power of two. Times any other, only float32 holds a 16-bit scale.
  bool is_symmetric;

  /// As an affine module. `zero(row, block)` gives a zero point.
  template <class Zero>
  [[nodiscard]] Module import(const Source& source, const Zero& zero) const {
    const std::int64_t rows = codes->shape[0];
    const std::int64_t blocks = scales->shape[is_transposed ? 0 : 1];
    const bool is_shared = !is_transposed && scales->shape.elements() == 1;
    if (!is_shared) {
      check_shape(scales, is_transposed ? Shape{blocks, rows} : Shape{rows, blocks}, codes);
    }
    const Groups groups({rows}, columns, block(source), scales);
    const std::int64_t row_scales = is_shared ? 0 : blocks;
    const auto scale = [view = *scales, row_step = is_transposed ? 1 : row_scales,
                        block_step = is_transposed ? rows : 1](
                           std::int64_t /*matrix*/, std::int64_t row, std::int64_t block) {
      return read_float(view.data, view.dtype, row * row_step + block * block_step);
    };
    const auto offset = [scale, zero](std::int64_t matrix, std::int64_t row, std::int64_t block) {
      return -scale(matrix, row, block) * static_cast<float>(zero(row, block));
    };
    return {.weight = codes,
            .scales = groups.spread(scales.name, scales->dtype, scale),
            .offsets =
                groups.spread(scales.name, is_symmetric ? scales->dtype : DType::kFloat32, offset),
            .bias = source.find("bias"),
            .mode = std::string(Affine<4>::kMode),
            .columns = columns};
  }

  /// How many columns share a scale.
  [[nodiscard]] std::int64_t block(const Source& source) const {
    return solve_block(columns, scales->shape[is_transposed ? 0 : 1], source.scheme.block_columns,
                       scales, codes);
  }
};

/// Sorts a module's columns by the group that `g_idx` gives each, as act-order (`desc_act`) needs.
/// Refuses groups that do not have `block` columns each, but for a shorter last one.
void sort_columns(Module& module, const Part& g_idx, std::int64_t block);

}  // namespace switchglu::importers
