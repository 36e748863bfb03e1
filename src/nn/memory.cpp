#include "nn/memory.h"

#include <algorithm>
#include <cstdint>

#include "core/refuse.h"
#include "ops/backend.h"

namespace switchglu::nn {

MemoryBudget::MemoryBudget(Device device, std::optional<std::size_t> cap, std::size_t slack)
    : device_(device),
      cap_(cap),
      taken_(std::make_shared<std::atomic<std::size_t>>(backend_for(device).overhead_bytes() +
                                                        slack)) {}

std::size_t MemoryBudget::left_of_cap() const {
  return cap_ ? *cap_ - std::min(taken_->load(), *cap_) : SIZE_MAX;
}

std::size_t MemoryBudget::free_bytes() const {
  return std::min(backend_for(device_).free_bytes(), left_of_cap());
}

void MemoryBudget::check(std::string_view what, std::size_t bytes) const {
  const std::size_t free = free_bytes();
  if (bytes <= free) return;
  const auto size = [](std::size_t count) {
    const double megabytes = 1e-6 * static_cast<double>(count);
    return megabytes < 100 ? fmt::format("{:.1f} MB", megabytes)
                           : fmt::format("{:.2f} GB", megabytes / 1000);
  };
  if (cap_ && free == left_of_cap())
    refuse("{} would take {}, but {} is left of the {} of GPU memory that it may use", what,
           size(bytes), size(free), size(*cap_));
  refuse("{} would take {}, but {} has {} free", what, size(bytes), to_string(device_), size(free));
}

std::shared_ptr<void> MemoryBudget::take(std::string_view what, std::size_t bytes) const {
  check(what, bytes);
  return count(bytes);
}

std::shared_ptr<void> MemoryBudget::count(std::size_t bytes) const {
  *taken_ += bytes;
  return {nullptr, [taken = taken_, bytes](void*) { *taken -= bytes; }};
}

}  // namespace switchglu::nn
