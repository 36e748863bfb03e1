#pragma once

// Passes that order, move and add rows. None is empty.

#include <cstdint>

#include "backend/routing.h"
#include "core/floats.h"
#include "switchglu/plan.h"

namespace switchglu {

/// A stable sort of ids.
struct Ordering {
  Ids ids;
  int count = 0;
  int* order = nullptr;   ///< which id each place holds
  int* places = nullptr;  ///< where each id went
  void* workspace = nullptr;
  void* stream = nullptr;

  /// Ids that can be no expert's share the last key.
  static constexpr int kKeys = kMaxExperts + 1;

  [[nodiscard]] SWITCHGLU_INLINE int key(int index) const {
    const int id = ids.below(kMaxExperts, index);
    return id == kNowhere ? kKeys - 1 : id;
  }
};

/// to[i] = from[ids[i] / ids_per_row], or zeros.
struct Taking {
  Ids ids;
  int id_count = 0;  ///< that are in range
  int ids_per_row = 1;
  int rows = 0;  ///< of `to`
  std::int64_t row_bytes = 0;
  const void* from = nullptr;
  void* to = nullptr;
  void* stream = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int source(std::int64_t row) const {
    const int id = ids.below(id_count, row);
    return id == kNowhere ? kNowhere : id / ids_per_row;
  }
};

template <class Void>
struct TensorElements {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
};

/// sum = addend + term, in float32. The sum may overwrite the addend.
struct Adding {
  std::int64_t count = 0;
  TensorElements<const void> addend, term;
  TensorElements<void> sum;
  void* stream = nullptr;

  SWITCHGLU_INLINE void operator()(std::int64_t i) const {
    write_float(sum.data, sum.dtype, i,
                read_float(addend.data, addend.dtype, i) + read_float(term.data, term.dtype, i));
  }
};

/// mapped[i] = map[ids[i]], or `kNowhere` for an id outside the map.
struct IdMapping {
  std::int64_t count = 0;
  Ids ids;
  const std::int32_t* map = nullptr;
  int map_size = 0;
  std::int32_t* mapped = nullptr;
  void* stream = nullptr;

  SWITCHGLU_INLINE void operator()(std::int64_t i) const {
    const int id = ids.below(map_size, i);
    mapped[i] = id == kNowhere ? kNowhere : map[id];
  }
};

/// Gives each pair its row of x in its expert's column order:
/// y[pair, k] = x[pair / pairs_per_row, order[expert, k]]. A pair without an expert gets zeros.
struct ColumnGather {
  Routing routing;
  int pairs_per_row = 1;
  int columns = 0;
  const std::int32_t* order = nullptr;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  void* y = nullptr;
  void* stream = nullptr;

  /// `Word` is an unsigned integer of `dtype`'s size.
  template <class Word>
  SWITCHGLU_INLINE void copy(int pair, int expert, int column) const {
    const Word* row = static_cast<const Word*>(x) + std::int64_t{pair / pairs_per_row} * columns;
    static_cast<Word*>(y)[std::int64_t{pair} * columns + column] =
        expert == Routing::kNoExpert ? Word{} : row[order[std::int64_t{expert} * columns + column]];
  }
};

}  // namespace switchglu
