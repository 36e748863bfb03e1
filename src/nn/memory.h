#pragma once

// How much memory a model may still take.

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "switchglu/device.h"

namespace switchglu::nn {

/// A device's free memory, within any cap on all that a model and its batchers take. Any number of
/// threads may use it.
class MemoryBudget {
 public:
  /// The `cap` also covers the device's overhead, and `slack` for the rounding of allocations.
  explicit MemoryBudget(Device device, std::optional<std::size_t> cap = {}, std::size_t slack = 0);

  [[nodiscard]] std::size_t free_bytes() const;
  /// Refuses `bytes` that are not free, for `what`.
  void check(std::string_view what, std::size_t bytes) const;
  /// Does the same, and counts them as taken for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> take(std::string_view what, std::size_t bytes) const;
  /// Counts bytes that have been allocated already.
  [[nodiscard]] std::shared_ptr<void> count(std::size_t bytes) const;

 private:
  [[nodiscard]] std::size_t left_of_cap() const;

  Device device_;
  std::optional<std::size_t> cap_;
  std::shared_ptr<std::atomic<std::size_t>> taken_;
};

}  // namespace switchglu::nn
