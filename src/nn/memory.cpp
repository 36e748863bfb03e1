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
  const auto gigabytes = [](std::size_t count) { return 1e-9 * static_cast<double>(count); };
  if (cap_ && free == left_of_cap()) {
    refuse("{} would take {:.2f} GB, but gpu_memory leaves {:.2f} GB of its {:.2f} GB", what,
           gigabytes(bytes), gigabytes(free), gigabytes(*cap_));
  }
  refuse("{} would take {:.2f} GB, but {} has {:.2f} GB free", what, gigabytes(bytes),
         to_string(device_), gigabytes(free));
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
