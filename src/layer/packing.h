#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "formats/stored_layer.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Projections repacked into one buffer on their device, with two plain arrays after them.
struct PackedBuffer {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  std::vector<PackedMatrix> matrices;
  const float* floats = nullptr;           ///< null if there are none
  const std::int32_t* integers = nullptr;  ///< null if there are none

  /// The same in a copy of the memory, which the caller keeps.
  [[nodiscard]] PackedBuffer relocated(const void* copy) const;
};

/// Reads a few experts at a time, so it needs about a twentieth of a layer besides the buffer.
PackedBuffer pack(std::span<const StoredProjection> projections, const LoadOptions& options,
                  std::span<const float> floats = {}, std::span<const std::int32_t> integers = {});

/// The inverse of `pack`. The packed memory must outlive the result.
StoredProjection unpack(const PackedMatrix& matrix, Device device);

/// Copies an array from a device.
template <class T>
std::vector<T> download(const Backend& backend, const T* from, std::int64_t count) {
  std::vector<T> values(count);
  if (count > 0) backend.download(values.data(), from, count * sizeof(T));
  return values;
}

}  // namespace switchglu
