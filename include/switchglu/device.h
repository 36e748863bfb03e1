#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace switchglu {

/// Where memory lives and kernels run.
struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  /// Reads "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view text);

  friend bool operator==(const Device&, const Device&) = default;
};

std::string to_string(Device device);

/// Returns the number of GPUs: zero in a build without CUDA, or on a machine without a driver.
int cuda_device_count();

/// Weights and workspaces start on a multiple of this many bytes.
inline constexpr std::size_t kAlignment = 64;

/// Uninitialised, aligned memory on `device`, for callers without an allocator of their own.
std::shared_ptr<void> allocate(Device device, std::size_t bytes);

}  // namespace switchglu
