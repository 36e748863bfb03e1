#include "formats/rearrange.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/make_format.h"
#include "formats/reference.h"

namespace switchglu {
namespace {

/// Copies `count` learned biases, or zeros for a matrix without any, as float32.
std::byte* copy_biases(const StoredMatrix& from, std::int64_t first, std::int64_t count,
                       std::byte* to) {
  for (std::int64_t i = 0; i < count; ++i) {
    const float bias = from.bias != nullptr ? read_float(from.bias, from.bias_type, first + i) : 0;
    write_float(to, DType::kFloat32, i, bias);
  }
  return to + count * sizeof(float);
}

HostMatrix permute_rows(const MatrixSpec& spec, const StoredMatrix& from,
                        std::span<const std::int32_t> order) {
  HostMatrix permuted{{.global_scale = from.global_scale}};
  for (const auto& [part, row_bytes] : parts_of(spec)) {
    std::byte* to = permuted.allocate(part, spec.rows * row_bytes);
    for (const std::int32_t row : order)
      to = std::copy_n(from.*part + row * row_bytes, row_bytes, to);
  }
  if (spec.has_bias) {
    std::byte* to = permuted.allocate(&StoredMatrix::bias, spec.rows * 4);
    for (const std::int32_t row : order) to = copy_biases(from, row, 1, to);
  }
  return permuted;
}

}  // namespace

bool can_stack(std::span<const StoredProjection> matrices) {
  const StoredProjection& first = matrices.front();
  return std::ranges::all_of(matrices, [&](const StoredProjection& matrix) {
    return matrix.spec.format == first.spec.format && matrix.column_order == first.column_order &&
           (!first.spec.format.info().has_global_scale ||
            matrix.read(0).global_scale == first.read(0).global_scale);
  });
}

StoredProjection stack(std::span<const StoredProjection> matrices) {
  StoredProjection stacked = matrices.front();
  for (const StoredProjection& matrix : matrices.subspan(1)) {
    stacked.spec.rows += matrix.spec.rows;
    stacked.spec.has_bias |= matrix.spec.has_bias;
  }
  stacked.read = [spec = stacked.spec,
                  all = std::vector(matrices.begin(), matrices.end())](std::int64_t /*expert*/) {
    HostMatrix whole;
    const auto parts = parts_of(spec);
    std::array<std::byte*, parts.size()> to{};
    for (std::size_t i = 0; i < parts.size(); ++i) {
      to[i] = whole.allocate(parts[i].member, spec.rows * parts[i].row_bytes);
    }
    std::byte* biases =
        spec.has_bias ? whole.allocate(&StoredMatrix::bias, spec.rows * 4) : nullptr;
    for (const StoredProjection& projection : all) {
      const HostMatrix matrix = projection.read(0);
      const std::int64_t rows = projection.spec.rows;
      for (std::size_t i = 0; i < parts.size(); ++i) {
        to[i] = std::copy_n(matrix.*parts[i].member, rows * parts[i].row_bytes, to[i]);
      }
      if (spec.has_bias) biases = copy_biases(matrix, 0, rows, biases);
      whole.global_scale = matrix.global_scale;
    }
    return whole;
  };
  return stacked;
}

StoredProjection join_columns(std::span<const StoredProjection> matrices) {
  MatrixSpec spec = matrices.front().spec;
  for (const StoredProjection& matrix : matrices.subspan(1)) spec.columns += matrix.spec.columns;
  return {spec, [spec, all = std::vector(matrices.begin(), matrices.end())](std::int64_t expert) {
            HostMatrix whole;
            const auto parts = parts_of(spec);
            std::array<std::byte*, parts.size()> to{};
            for (std::size_t i = 0; i < parts.size(); ++i) {
              to[i] = whole.allocate(parts[i].member, spec.rows * parts[i].row_bytes);
            }
            for (const StoredProjection& projection : all) {
              const HostMatrix matrix = projection.read(expert);
              for (std::size_t i = 0; i < parts.size(); ++i) {
                const auto [member, bytes] = parts_of(projection.spec)[i];
                for (std::int64_t row = 0; row < spec.rows; ++row) {
                  std::copy_n(matrix.*member + row * bytes, bytes,
                              to[i] + row * parts[i].row_bytes);
                }
                to[i] += bytes;
              }
              whole.global_scale = matrix.global_scale;
            }
            return whole;
          }};
}

StoredProjection take_experts(const StoredProjection& from, std::int64_t first,
                              std::int64_t count) {
  StoredProjection taken{
      from.spec, [read = from.read, first](std::int64_t expert) { return read(first + expert); }};
  taken.spec.experts = count;
  for (std::int64_t expert = first; expert < first + count; ++expert) {
    const auto order = from.order_of(expert);
    taken.column_order.insert(taken.column_order.end(), order.begin(), order.end());
  }
  return taken;
}

StoredProjection take_rows(const StoredProjection& from, std::int64_t first, std::int64_t count) {
  StoredProjection taken = from;
  taken.spec.rows = count;
  taken.read = [read = from.read, spec = from.spec, first](std::int64_t expert) {
    HostMatrix matrix = read(expert);
    for (const auto& [part, row_bytes] : parts_of(spec)) matrix.*part += first * row_bytes;
    if (spec.has_bias) matrix.bias += first * size_of(matrix.bias_type);
    return matrix;
  };
  return taken;
}

StoredProjection take_columns(const StoredProjection& from, std::int64_t first,
                              std::int64_t count) {
  const auto with_columns = [&](std::int64_t columns) {
    return MatrixSpec{from.spec.format, from.spec.experts, from.spec.rows, columns};
  };
  return {with_columns(count),
          [read = from.read, rows = from.spec.rows, whole = parts_of(from.spec),
           skipped = parts_of(with_columns(first)),
           kept = parts_of(with_columns(count))](std::int64_t expert) {
            const HostMatrix matrix = read(expert);
            HostMatrix taken{{.global_scale = matrix.global_scale}};
            for (std::size_t i = 0; i < kept.size(); ++i) {
              const auto [part, bytes] = kept[i];
              std::byte* to = taken.allocate(part, rows * bytes);
              for (std::int64_t row = 0; row < rows; ++row) {
                to = std::copy_n(matrix.*part + row * whole[i].row_bytes + skipped[i].row_bytes,
                                 bytes, to);
              }
            }
            return taken;
          }};
}

StoredProjection append_experts(const StoredProjection& first, const StoredProjection& second) {
  StoredProjection both = first;
  both.spec.experts += second.spec.experts;
  both.read = [head = first.read, tail = second.read,
               count = first.spec.experts](std::int64_t expert) {
    return expert < count ? head(expert) : tail(expert - count);
  };
  both.column_order.insert(both.column_order.end(), second.column_order.begin(),
                           second.column_order.end());
  return both;
}

StoredProjection in_float32(const StoredProjection& projection) {
  MatrixSpec spec = projection.spec;
  spec.format = make_format("none", 0, 0, DType::kFloat32);
  spec.column_order = ColumnOrder::kNatural;
  return {spec, [spec, projection](std::int64_t expert) {
            const reference::Matrix exact(projection, expert);
            HostMatrix floats = exact.stored();
            floats.global_scale = 1;
            std::byte* values = floats.allocate(&StoredMatrix::codes, spec.expert_bytes());
            for (std::int64_t row = 0, at = 0; row < spec.rows; ++row) {
              for (const double value : exact.row(row)) {
                write_float(values, DType::kFloat32, at++, static_cast<float>(value));
              }
            }
            return floats;
          }};
}

StoredBank fold_down_order(StoredBank bank) {
  if (!bank.down.spec.is_permuted()) return bank;
  const auto down = std::make_shared<const StoredProjection>(bank.down);
  for (StoredProjection* projection : {&bank.gate, &bank.up}) {
    projection->read = [down, spec = projection->spec,
                        read = projection->read](std::int64_t expert) {
      return permute_rows(spec, read(expert), down->order_of(expert));
    };
  }
  bank.down.spec.column_order = ColumnOrder::kNatural;
  bank.down.column_order.clear();
  return bank;
}

}  // namespace switchglu
