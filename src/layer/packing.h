#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Projections repacked into one buffer on their device.
struct PackedBuffer {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  std::vector<PackedMatrix> matrices;
};

PackedBuffer pack(std::initializer_list<const StoredProjection*> projections,
                  const LoadOptions& options);

}  // namespace switchglu
