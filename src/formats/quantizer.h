#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/format.h"

namespace switchglu {

/// Rows in MLX's layout are whole groups, so any number of them are one run of groups.
struct GroupsToQuantize {
  Format format;  ///< of a scaled codec, with any offsets of the scales' type
  float global_scale = 1;
  std::int64_t count = 0;
  const void* weights = nullptr;
  DType dtype = DType::kFloat32;
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;
  std::byte* offsets = nullptr;
};

/// Each group gets the one of a few scales and offsets, MLX's rule among them, that leaves it the
/// least squared error. The weights are finite.
void quantize_groups(const GroupsToQuantize& groups);

}  // namespace switchglu
