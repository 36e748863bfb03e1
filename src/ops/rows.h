#pragma once

// Operators that sort, move and add rows. None is called on an empty tensor.

#include <cstdint>

#include "ops/experts.h"

namespace switchglu {

/// A stable argsort of expert ids.
struct Argsort {
  /// Ids that can be no expert's share the last key.
  static constexpr int kKeys = kMaxExperts + 1;

  Ids ids;
  int count = 0;
  int* order = nullptr;    ///< the index of the id at each sorted position
  int* inverse = nullptr;  ///< the sorted position of each id

  [[nodiscard]] SWITCHGLU_INLINE int key(int index) const {
    const int id = ids.below(kMaxExperts, index);
    return id == kNoId ? kKeys - 1 : id;
  }
};

/// to[i] = from[ids[i] / ids_per_row], or zeros for an id that is not below `id_count`.
struct GatherRows {
  Ids ids;
  int id_count = 0;
  int ids_per_row = 1;
  int rows = 0;  ///< of `to`
  std::int64_t row_bytes = 0;
  const void* from = nullptr;
  void* to = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int source(std::int64_t row) const {
    const int id = ids.below(id_count, row);
    return id == kNoId ? kNoId : id / ids_per_row;
  }
};

template <class Void>
struct TensorElements {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
};

/// sum = a + b, in float32. The sum may overwrite a.
struct Add {
  std::int64_t count = 0;
  TensorElements<const void> a, b;
  TensorElements<void> sum;

  SWITCHGLU_INLINE void operator()(std::int64_t i) const {
    write_float(sum.data, sum.dtype, i,
                read_float(a.data, a.dtype, i) + read_float(b.data, b.dtype, i));
  }
};

/// Gives each pair its row of x in its expert's column order:
/// y[pair, k] = x[pair / pairs_per_row, order[expert, k]]. A pair without an expert gets zeros.
struct GatherColumns {
  Routing routing;
  int pairs_per_row = 1;
  int columns = 0;
  const std::int32_t* order = nullptr;
  std::int64_t order_stride = 0;  ///< in elements, from one expert to the next
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  void* y = nullptr;

  /// `Word` is an unsigned integer of `dtype`'s size.
  template <class Word>
  SWITCHGLU_INLINE void copy(int pair, int expert, int column) const {
    const Word* row = static_cast<const Word*>(x) + std::int64_t{pair / pairs_per_row} * columns;
    static_cast<Word*>(y)[std::int64_t{pair} * columns + column] =
        expert == kNoId ? Word{} : row[order[expert * order_stride + column]];
  }
};

}  // namespace switchglu
