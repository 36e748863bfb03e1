#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Projections repacked into one buffer on their device.
struct PackedBuffer {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  std::vector<PackedMatrix> matrices;
  const float* floats = nullptr;  ///< that follow them, if any

  /// The same in a copy of the memory, which the caller keeps.
  [[nodiscard]] PackedBuffer relocated(const void* copy) const;
};

PackedBuffer pack(const std::vector<const StoredProjection*>& projections,
                  const LoadOptions& options, std::span<const float> floats = {});

}  // namespace switchglu
