#pragma once

// Passes that order, move and add rows. None is empty.

#include <cstdint>

#include "backend/ids.h"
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

/// sum += term
struct Adding {
  DType dtype = DType::kFloat32;
  std::int64_t count = 0;
  const void* term = nullptr;
  void* sum = nullptr;
  void* stream = nullptr;

  SWITCHGLU_INLINE void add(std::int64_t i) const {
    write_float(sum, dtype, i, read_float(sum, dtype, i) + read_float(term, dtype, i));
  }
};

}  // namespace switchglu
