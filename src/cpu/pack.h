#pragma once

#include <cstddef>

#include "formats/stored.h"

namespace switchglu::cpu {

/// Writes every byte of the projection's `Layout` at `out`.
void pack(const StoredProjection& projection, std::byte* out);

}  // namespace switchglu::cpu
