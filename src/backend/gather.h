#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backend/ids.h"
#include "formats/stored.h"
#include "switchglu/plan.h"

namespace switchglu {

/// Which row of x, and which expert, go into each row of a gathered product.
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

  /// Where a row's two indices lie. Finding it reads no memory.
  struct Place {
    unsigned x_at, w_at, in_matrix;
  };

  [[nodiscard]] SWITCHGLU_INLINE Place place(unsigned row) const {
    unsigned rest = row / matrix_rows;
    Place found{0, 0, row - rest * matrix_rows};
    for (int axis = 0; axis < axes; ++axis) {
      const unsigned outer = rest / extents[axis];
      const unsigned along = rest - outer * extents[axis];
      found.x_at += along * x.strides[axis];
      found.w_at += along * w.strides[axis];
      rest = outer;
    }
    return found;
  }

  [[nodiscard]] SWITCHGLU_INLINE Source source(const Place& place) const {
    const int x_matrix = x.matrix(place.x_at);
    if (x_matrix == kNowhere) return {kNowhere, 0};
    return {w.matrix(place.w_at), static_cast<int>(x_matrix * matrix_rows + place.in_matrix)};
  }
  [[nodiscard]] SWITCHGLU_INLINE Source source(unsigned row) const { return source(place(row)); }
};

/// A gathered product on quantized weights in MLX's layout. No operand is empty, and pointers are
/// aligned only to their elements.
struct Gather {
  MatrixSpec spec;
  StoredMatrix weights;  ///< the first expert's, on the device; the others follow it
  Broadcast broadcast;
  int rows = 0;  ///< of y
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  const void* up = nullptr;  ///< like y; if it is there, y is silu(product) * up
  void* y = nullptr;
  void* workspace = nullptr;
  void* stream = nullptr;
  std::optional<Isa> max_isa = {};
};

}  // namespace switchglu
