#pragma once

#include <cstdint>

#include "checkpoint/importers/source.h"

namespace switchglu::importers {

/// `count` output rows of a matrix: `first`, `first + step` and so on.
struct Rows {
  std::int64_t count, first = 0, step = 1;
};

/// The scales of an FP8 matrix, or of a stack of them: one for each block, for each output row,
/// for each matrix, or for all.
class BlockScales {
 public:
  /// `weight` is [..., rows, columns], or [..., columns, rows] if it `is_transposed`.
  BlockScales(Part scales, const Part& weight, bool is_transposed, const Scheme& scheme);

  /// Whether they are MXFP8's: a power of two for every 32 columns of every row.
  [[nodiscard]] bool is_microscaled() const;

  /// The scales of `rows`, as the fp8 codec has them.
  [[nodiscard]] Part spread(const Rows& rows) const;

 private:
  Part scales_;
  Shape matrices_;  ///< [] or [experts]
  std::int64_t columns_;
  std::int64_t block_rows_, block_columns_;
  /// How many scales apart the next matrix's, and the next block's down and across, lie.
  std::int64_t matrix_step_, row_step_, column_step_;
  bool divides_;
};

}  // namespace switchglu::importers
