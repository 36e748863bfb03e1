#pragma once

#include <cstddef>
#include <cstdint>

#include "core/common.h"
#include "switchglu/device.h"

namespace switchglu {

/// Carves aligned arrays from a buffer. Without a buffer it only counts, so the code that lays out
/// a workspace is also the code that sizes it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(void* buffer) : buffer_(static_cast<std::byte*>(buffer)) {}

  template <class T>
  T* take(std::int64_t count) {
    void* array = buffer_ == nullptr ? nullptr : buffer_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return static_cast<T*>(array);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* buffer_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace switchglu
