#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/backend.h"
#include "switchglu/switch_glu.h"

namespace switchglu::nn {

/// Projections of the same experts. Each expert's matrices are packed into one slot.
using SlotContents = std::vector<StoredProjection>;

/// A module's weights in one buffer on their device: packed matrices, and two plain arrays.
struct PackedBuffer {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
  std::vector<PackedMatrix> matrices;      ///< in the order that they were given
  const float* floats = nullptr;           ///< null if there are none
  const std::int32_t* integers = nullptr;  ///< null if there are none

  /// Returns the same over a copy of the memory, which the caller keeps.
  [[nodiscard]] PackedBuffer relocated(const void* copy) const;

  /// Appends which narrow types the matrices' scales exceed.
  void append_ranges_to(Descriptor& descriptor) const;
  /// Waits for the device, and then copies a buffer of the same layout over this one's memory.
  /// Refuses scales that exceed a type which this one's do not, since calls were planned for those.
  void overwrite_with(const PackedBuffer& other, Device device, bool quantizes_activations) const;
};

/// Returns the size of a slot that holds one of each of these matrices.
std::int64_t slot_bytes_of(std::span<const MatrixSpec> specs, Device device);
/// Returns where they lie in slots that start at `slots`.
std::vector<PackedMatrix> lay_out_slots(std::span<const MatrixSpec> specs, const std::byte* slots,
                                        Device device);

/// Reads a few experts at a time, so it needs about a twentieth of a layer besides the buffer.
PackedBuffer pack(std::span<const SlotContents> contents, const LoadOptions& options,
                  std::span<const float> floats = {}, std::span<const std::int32_t> integers = {});

/// Inverts `pack`, on the same device. The packed memory must outlive the result.
StoredProjection unpack(const PackedMatrix& matrix, Device device);

}  // namespace switchglu::nn
