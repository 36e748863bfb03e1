#pragma once

// Stored projections, joined, cut and reordered. Only `in_float32` and `narrowed` change a format.
// Nothing is copied until the result is read, and then it is copied on the device that holds it.

#include <cstdint>
#include <span>
#include <vector>

#include "formats/stored_layer.h"

namespace switchglu {

/// Returns whether projections of one matrix each, with as many columns, can be stacked.
bool can_stack(std::span<const StoredProjection> matrices);
/// Puts such matrices one above the other.
StoredProjection stack(std::span<const StoredProjection> matrices);
/// Puts matrices of one format and global scale side by side. They have no learned biases.
StoredProjection join_columns(std::span<const StoredProjection> matrices);

// These take `count` experts, rows or columns from `first` on. Columns are whole groups, and leave
// any learned bias behind.
StoredProjection take_experts(const StoredProjection& from, std::int64_t first, std::int64_t count);
StoredProjection take_rows(const StoredProjection& from, std::int64_t first, std::int64_t count);
StoredProjection take_columns(const StoredProjection& from, std::int64_t first, std::int64_t count);

/// Returns matrices whose row i is row `order[i]` of these.
StoredProjection reorder_rows(const StoredProjection& from, std::vector<std::int32_t> order);

/// Returns the experts of `first` and then those of `second`, which differ only in their number.
StoredProjection append_experts(const StoredProjection& first, const StoredProjection& second);

/// Dequantizes a projection on the host, and puts its columns in their natural order.
StoredProjection in_float32(const StoredProjection& projection);

/// Returns a lone float32 matrix in bfloat16 if that is exact, and otherwise as it is. It reads the
/// matrix at once.
StoredProjection narrowed(const StoredProjection& projection);

/// Moves down's permutation into the rows of gate and up, where it costs a call nothing.
StoredBank fold_down_order(StoredBank bank);

}  // namespace switchglu
