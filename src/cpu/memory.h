#pragma once

#include <cstddef>
#include <memory>

namespace switchglu::cpu {

/// Uninitialised and aligned to `kAlignment`; on huge pages if large. Throws `std::bad_alloc`.
std::shared_ptr<void> allocate(std::size_t bytes);

}  // namespace switchglu::cpu
