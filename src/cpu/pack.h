#pragma once

#include <cstddef>

#include "cpu/layout.h"
#include "formats/stored.h"

namespace switchglu::cpu {

/// Writes every byte of the projection's `Layout` at `out`.
void pack(const StoredProjection& projection, std::byte* out);

/// Packs so many `rows`, without a bias, as the one expert of `layout`, on this thread alone.
void pack_rows(const StoredMatrix& matrix, int rows, const Layout& layout, std::byte* out);

}  // namespace switchglu::cpu
