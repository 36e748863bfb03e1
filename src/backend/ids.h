#pragma once

#include <cstdint>

#include "core/portability.h"

namespace switchglu {

/// What an id that is out of range stands for.
inline constexpr int kNowhere = -1;

/// The caller's 32- or 64-bit integers, signed or not.
struct Ids {
  const void* data = nullptr;
  bool wide = false;

  /// Id number `index` if it lies in [0, count).
  [[nodiscard]] SWITCHGLU_INLINE int below(int count, std::int64_t index) const {
    // Read as unsigned, a negative id is out of range too.
    const std::uint64_t id = wide ? static_cast<const std::uint64_t*>(data)[index]
                                  : static_cast<const std::uint32_t*>(data)[index];
    return id < static_cast<std::uint64_t>(count) ? static_cast<int>(id) : kNowhere;
  }
};

}  // namespace switchglu
