#pragma once

#include <cstddef>
#include <span>

#include "cpu/layout.h"
#include "formats/stored_layer.h"

namespace switchglu::cpu {

/// Writes every byte of these experts' `layout`, one after the other from `out`.
void pack(std::span<const HostMatrix> experts, const Layout& layout, std::byte* out);

/// The inverse of `pack`, for the expert at `packed`.
HostMatrix unpack(const MatrixSpec& spec, const std::byte* packed);

/// Packs so many `rows`, without a bias, as the one expert of `layout`, on this thread alone.
void pack_rows(const StoredMatrix& matrix, int rows, const Layout& layout, std::byte* out);

}  // namespace switchglu::cpu
