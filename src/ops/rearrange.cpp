#include "ops/rearrange.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/codec_list.h"
#include "ops/backend.h"
#include "ops/convert.h"
#include "ops/scale_range.h"

namespace switchglu {

namespace {

OwnedMatrix permute_rows(const MatrixSpec& spec, const OwnedMatrix& from,
                         std::span<const std::int32_t> order) {
  OwnedMatrix permuted{{.global_scale = from.global_scale, .bias_type = from.bias_type},
                       from.device};
  const std::shared_ptr<std::int32_t> on_device = upload(from.device, order);
  const auto permute = [&](MatrixMember member, std::int64_t row_bytes) {
    CopyStrided copy =
        CopyStrided::of_rows(spec.rows, row_bytes, from.*member, row_bytes,
                             permuted.allocate(member, spec.rows * row_bytes), row_bytes);
    copy.row_order = on_device.get();
    convert(from.device, copy);
  };
  for (const auto& [member, row_bytes] : parts_of(spec)) permute(member, row_bytes);
  if (spec.has_bias) permute(&StoredMatrix::bias, static_cast<int>(size_of(from.bias_type)));
  return permuted;
}

/// Joins one expert's matrices into one of `spec`: side by side, or else one above the other.
OwnedMatrix concatenate(const MatrixSpec& spec, std::span<const StoredProjection> projections,
                        std::int64_t expert, Screening* screening, bool side_by_side) {
  std::vector<OwnedMatrix> matrices;
  for (const StoredProjection& projection : projections)
    matrices.push_back(projection.read(expert, screening));
  const auto on_first_device = [&](const OwnedMatrix& each) {
    return each.device == matrices[0].device;
  };
  const Device device =
      std::ranges::all_of(matrices, on_first_device) ? matrices[0].device : Device::cpu();

  OwnedMatrix whole{{.global_scale = matrices[0].global_scale}, device};
  const auto parts = parts_of(spec);
  std::array<std::byte*, parts.size()> to{};
  for (std::size_t i = 0; i < parts.size(); ++i)
    to[i] = whole.allocate(parts[i].member, spec.rows * parts[i].row_bytes);
  std::byte* biases = spec.has_bias ? whole.allocate(&StoredMatrix::bias, spec.rows * 4) : nullptr;
  for (std::size_t n = 0; n < matrices.size(); ++n) {
    const MatrixSpec& own = projections[n].spec;
    const OwnedMatrix matrix =
        matrices[n].device == device ? matrices[n] : to_host(own, matrices[n]);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto [member, bytes] = parts_of(own)[i];
      convert(device, CopyStrided::of_rows(own.rows, bytes, matrix.*member, bytes, to[i],
                                           parts[i].row_bytes));
      to[i] += side_by_side ? bytes : own.rows * bytes;
    }
    if (!spec.has_bias) continue;
    convert(device, ConvertScales{.extent = {own.rows, 1},
                                  .from = matrix.bias,
                                  .from_type = matrix.bias_type,
                                  .to = biases});
    biases += own.rows * sizeof(float);
  }
  return whole;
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
  stacked.reader = [spec = stacked.spec, all = std::vector(matrices.begin(), matrices.end())](
                       std::int64_t expert, Screening* screening) {
    return concatenate(spec, all, expert, screening, false);
  };
  return stacked;
}

StoredProjection join_columns(std::span<const StoredProjection> matrices) {
  MatrixSpec spec = matrices.front().spec;
  for (const StoredProjection& matrix : matrices.subspan(1)) spec.columns += matrix.spec.columns;
  return {spec, [spec, all = std::vector(matrices.begin(), matrices.end())](std::int64_t expert,
                                                                            Screening* screening) {
            return concatenate(spec, all, expert, screening, true);
          }};
}

StoredProjection take_experts(const StoredProjection& from, std::int64_t first,
                              std::int64_t count) {
  StoredProjection taken{from.spec,
                         [read = from.reader, first](std::int64_t expert, Screening* screening) {
                           return read(first + expert, screening);
                         }};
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
  taken.reader = [read = from.reader, spec = from.spec, first](std::int64_t expert,
                                                               Screening* screening) {
    OwnedMatrix matrix = read(expert, screening);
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
          [read = from.reader, rows = from.spec.rows, whole = parts_of(from.spec),
           skipped = parts_of(with_columns(first)),
           kept = parts_of(with_columns(count))](std::int64_t expert, Screening* screening) {
            const OwnedMatrix matrix = read(expert, screening);
            OwnedMatrix taken{{.global_scale = matrix.global_scale}, matrix.device};
            for (std::size_t i = 0; i < kept.size(); ++i) {
              const auto [part, bytes] = kept[i];
              convert(matrix.device,
                      CopyStrided::of_rows(rows, bytes, matrix.*part + skipped[i].row_bytes,
                                           whole[i].row_bytes, taken.allocate(part, rows * bytes),
                                           bytes));
            }
            return taken;
          }};
}

StoredProjection reorder_rows(const StoredProjection& from, std::vector<std::int32_t> order) {
  StoredProjection reordered = from;
  reordered.reader = [read = from.reader, spec = from.spec, order = std::move(order)](
                         std::int64_t expert, Screening* screening) {
    return permute_rows(spec, read(expert, screening), order);
  };
  return reordered;
}

StoredProjection append_experts(const StoredProjection& first, const StoredProjection& second) {
  StoredProjection both = first;
  both.spec.experts += second.spec.experts;
  both.reader = [head = first.reader, tail = second.reader, count = first.spec.experts](
                    std::int64_t expert, Screening* screening) {
    return expert < count ? head(expert, screening) : tail(expert - count, screening);
  };
  both.column_order.insert(both.column_order.end(), second.column_order.begin(),
                           second.column_order.end());
  return both;
}

StoredProjection in_float32(const StoredProjection& projection) {
  MatrixSpec spec = projection.spec;
  spec.format = make_format("none", 0, 0, DType::kFloat32);
  spec.column_order = ColumnOrder::kNatural;
  return {spec, [spec, projection](std::int64_t expert, Screening* screening) {
            const Format& format = projection.spec.format;
            const OwnedMatrix matrix = to_host(projection.spec, projection.read(expert, screening));
            const std::span<const std::int32_t> order = projection.order_of(expert);
            OwnedMatrix floats = matrix;
            floats.global_scale = 1;
            std::byte* values = floats.allocate(&StoredMatrix::codes, spec.expert_bytes());
            const int columns = std::max(format.scale_columns(), 1);
            visit_codec(format, [&]<class Codec>(Codec) {
              for (std::int64_t at = 0; at < spec.rows * spec.columns; ++at) {
                const auto [scale, offset] = Codec::load_group(format, matrix, at / columns);
                const float code = Codec::Element::value(Codec::load_code(matrix, at / 8, at % 8));
                const std::int64_t column = at % spec.columns;
                write_float(values, DType::kFloat32,
                            order.empty() ? at : at - column + order[column],
                            std::fma(scale, code, offset) * matrix.global_scale);
              }
            });
            return floats;
          }};
}

StoredProjection narrowed(const StoredProjection& projection) {
  MatrixSpec spec = projection.spec;
  if (spec.format != make_format("none", 0, 0, DType::kFloat32)) return projection;
  const OwnedMatrix wide = to_host(spec, projection.read(0));
  spec.format = make_format("none", 0, 0, DType::kBFloat16);
  OwnedMatrix narrow = wide;
  std::byte* values = narrow.allocate(&StoredMatrix::codes, spec.expert_bytes());
  for (std::int64_t at = 0; at < spec.rows * spec.columns; ++at) {
    const float value = read_float(wide.codes, DType::kFloat32, at);
    write_float(values, DType::kBFloat16, at, value);
    if (read_float(values, DType::kBFloat16, at) != value) return projection;
  }
  return StoredProjection::of(spec, {narrow});
}

StoredBank fold_down_order(StoredBank bank) {
  if (!bank.down.spec.is_permuted()) return bank;
  const auto down = std::make_shared<const StoredProjection>(bank.down);
  for (StoredProjection* projection : {&bank.gate, &bank.up}) {
    projection->reader = [down, spec = projection->spec, read = projection->reader](
                             std::int64_t expert, Screening* screening) {
      return permute_rows(spec, read(expert, screening), down->order_of(expert));
    };
  }
  bank.down.spec.column_order = ColumnOrder::kNatural;
  bank.down.column_order.clear();
  return bank;
}

}  // namespace switchglu
