#pragma once

#include <array>
#include <cstdint>

#include "ops/experts.h"

namespace switchglu {

/// Which row of x, and which expert, go into each row of the result, by NumPy's broadcasting.
struct Broadcast {
  static constexpr int kMaxAxes = Shape::kMaxRank - 2;

  /// One of the two operands, as a list of matrices.
  struct Side {
    Ids ids;  ///< null for 0, 1, 2, ...
    int matrices = 0;
    std::array<unsigned, kMaxAxes> strides = {};  ///< in `ids`; 0 along an axis that it lacks

    [[nodiscard]] SWITCHGLU_INLINE int matrix(unsigned at) const {
      return ids.data == nullptr ? static_cast<int>(at) : ids.below(matrices, at);
    }
  };

  Side x, w;
  int axes = 0;
  std::array<unsigned, kMaxAxes> extents = {};  ///< the last axis first
  unsigned matrix_rows = 1;                     ///< M

  /// `x_row` is always one that exists.
  struct Source {
    int expert;
    int x_row;
  };

  /// The offsets of a row's two indices. Finding them reads no memory.
  struct IndexOffsets {
    unsigned x, w, in_matrix;
  };

  [[nodiscard]] SWITCHGLU_INLINE IndexOffsets offsets(unsigned row) const {
    unsigned rest = row / matrix_rows;
    IndexOffsets found{0, 0, row - rest * matrix_rows};
    for (int axis = 0; axis < axes; ++axis) {
      const unsigned outer = rest / extents[axis];
      const unsigned along = rest - outer * extents[axis];
      found.x += along * x.strides[axis];
      found.w += along * w.strides[axis];
      rest = outer;
    }
    return found;
  }

  [[nodiscard]] SWITCHGLU_INLINE Source source(const IndexOffsets& offsets) const {
    const int x_matrix = x.matrix(offsets.x);
    if (x_matrix == kNoId) return {kNoId, 0};
    return {w.matrix(offsets.w), static_cast<int>(x_matrix * matrix_rows + offsets.in_matrix)};
  }
  [[nodiscard]] SWITCHGLU_INLINE Source source(unsigned row) const { return source(offsets(row)); }
};

/// MLX's `gather_qmm`: a grouped GEMM on unpacked weights. No operand is empty, and pointers are
/// aligned only to their elements.
struct UnpackedGemm {
  MatrixSpec spec;
  StoredMatrix weights;  ///< the first expert's, on the device; the others follow it
  Broadcast broadcast;
  int rows = 0;  ///< of y
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  const void* up = nullptr;  ///< like y; if it is there, y is silu(x W^T) * up
  void* y = nullptr;
};

}  // namespace switchglu
