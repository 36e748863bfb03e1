#include "checkpoint/projection.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/scale_range.h"
#include "switchglu/plan.h"

namespace switchglu {
namespace {

using importers::check_shape;

constexpr std::array kParts{&Module::weight, &Module::scales, &Module::offsets, &Module::bias,
                            &Module::global_scale};

void check_global_scale(const Part& scale, std::int64_t experts) {
  if (scale->dtype != DType::kFloat32) {
    refuse("{} is {}: expected float32", scale.name, to_string(scale->dtype));
  }
  const std::int64_t count = scale->shape.elements();
  if (count != 1 && (count != experts || scale->shape[0] != experts)) {
    refuse("{} has shape {}: expected [] or [{}]", scale.name, to_string(scale->shape), experts);
  }
}

void check_shapes(const Module& module, bool is_stacked) {
  const Shape& shape = module.weight->shape;
  if (shape.rank() != (is_stacked ? 3 : 2)) {
    refuse("{} has shape {}: expected [{}rows, columns]", module.weight.name, to_string(shape),
           is_stacked ? "experts, " : "");
  }
  const Shape rows = is_stacked ? Shape{shape[0], shape[1]} : Shape{shape[0]};
  check_shape(module.bias, rows, module.weight);
  if (module.bias && !is_float(module.bias->dtype)) {
    refuse("{} is {}: expected float32, float16 or bfloat16", module.bias.name,
           to_string(module.bias->dtype));
  }
  if (module.scales) {
    Shape groups = rows;
    groups.push_back(module.scales->shape.rank() == 0 ? 1 : module.scales->shape[-1]);
    check_shape(module.scales, groups, module.weight);
    check_shape(module.offsets, groups, module.scales);
  }
  if (module.global_scale) check_global_scale(module.global_scale, is_stacked ? shape[0] : 1);
}

std::string summary(const Part& part) {
  if (!part) return "missing";
  return fmt::format("{} of shape {}", to_string(part->dtype), to_string(part->shape));
}

void check_alike(const Module& module, const Module& first) {
  for (const auto member : kParts) {
    const Part& part = module.*member;
    const Part& model = first.*member;
    if (summary(part) != summary(model)) {
      refuse("{} is {}, but {} is {}: experts of one format must have the same tensors", part.name,
             summary(part), model.name, summary(model));
    }
  }
}

void check_limit(const Part& weight, std::int64_t count, std::string_view what,
                 std::int64_t limit) {
  if (count > limit) refuse("{} has {} {}: expected at most {}", weight.name, count, what, limit);
}

/// Matrix `index` of the `count` that a module stacks.
struct Slice {
  const Module& module;
  std::int64_t index, count;
  Screening* screening;

  [[nodiscard]] std::int64_t bytes_of(const Part& part) const {
    return static_cast<std::int64_t>(part->bytes()) / count;
  }

  /// Points `member` at this matrix's slice of `part`, and checks that values of `type` are finite.
  void take(OwnedMatrix& matrix, MatrixMember member, const Part& part,
            std::optional<DType> type) const {
    if (!part) return;
    if (part->device != matrix.device) {
      refuse("{} is on {}, but {} is on {}", part.name, to_string(part->device), module.weight.name,
             to_string(matrix.device));
    }
    const std::int64_t bytes = bytes_of(part);
    if (part.convert) {
      part.convert(index, matrix.allocate(member, bytes));
    } else {
      matrix.*member = importers::bytes_of(part) + index * (part.stride != 0 ? part.stride : bytes);
    }
    if (type) check(part, {matrix.*member, DType::kUInt8, {bytes}, matrix.device}, *type);
  }

  void check(const Part& part, const TensorView& slice, DType type) const {
    if (screening != nullptr) {
      screening->check_finite(slice, type);
    } else if (part.convert || part.stride != 0) {
      const std::string which = count > 1 ? fmt::format("matrix {} of it", index) : "it";
      check_finite(fmt::format("{}, as {} is converted,", part.name, which), slice, type);
    } else {
      check_finite(part.name, slice, type, index * slice.bytes() / size_of(type));
    }
  }

  /// Only the start of a super-block's header is floating-point.
  void check_headers(const MatrixSpec& spec, const OwnedMatrix& matrix) const {
    const SuperBlock& block = spec.format.info().super_block;
    const std::int64_t headers = spec.rows * spec.groups();
    const std::int64_t bytes = block.has_minimums ? 4 : 2;
    const std::shared_ptr<void> halves = allocate_temporary(matrix.device, headers * bytes);
    convert(matrix.device, CopyStrided::of_rows(headers, bytes, matrix.scales, block.header_bytes(),
                                                static_cast<std::byte*>(halves.get()), bytes));
    check(module.scales, {halves.get(), DType::kUInt8, {headers * bytes}, matrix.device},
          DType::kFloat16);
  }

  [[nodiscard]] float global_scale(const CodecInfo& codec) const {
    const Part& part = module.global_scale;
    if (!part) return 1;
    const std::vector<std::byte> scales = importers::host_bytes(part);
    check_finite(part.name, {scales.data(), part->dtype, part->shape}, part->dtype);
    const float stored = read_float(scales.data(), part->dtype, index % part->shape.elements());
    if (module.global == Module::Global::kFactor) return stored;
    if (module.global == Module::Global::kLargestWeight) return stored / codec.global_scale_divisor;
    if (!std::isfinite(1 / stored)) refuse("{} is {}: expected a divisor", part.name, stored);
    return 1 / stored;
  }

  [[nodiscard]] OwnedMatrix read(const MatrixSpec& spec) const {
    const Format& format = spec.format;
    OwnedMatrix matrix{{.global_scale = global_scale(format.info())}, module.weight->device};
    if (module.bias) matrix.bias_type = module.bias->dtype;
    const bool has_headers = format.info().has_super_blocks();
    take(matrix, &StoredMatrix::codes, module.weight, format.info().code_type);
    take(matrix, &StoredMatrix::scales, module.scales,
         has_headers ? std::nullopt : std::optional(format.scale_type));
    if (has_headers) check_headers(spec, matrix);
    take(matrix, &StoredMatrix::offsets, module.offsets,
         is_float(format.offset_type) ? std::optional(format.offset_type) : std::nullopt);
    take(matrix, &StoredMatrix::bias, module.bias, matrix.bias_type);
    if (screening != nullptr) {
      screening->check_no_overflow(spec, matrix);
    } else {
      check_no_overflow(module.scales.name, spec, matrix);
    }
    return matrix;
  }
};

}  // namespace

ExpertRange choose_experts(const std::optional<ExpertRange>& wanted, std::int64_t count,
                           std::string_view name) {
  if (count > kMaxExperts)
    refuse("{} has {} experts: expected at most {}", name, count, kMaxExperts);
  if (wanted && (wanted->first < 0 || wanted->first >= wanted->end || wanted->end > count)) {
    refuse("experts is the range from {} up to {}: expected at least one of the {} that {} has",
           wanted->first, wanted->end, count, name);
  }
  return wanted.value_or(ExpertRange{0, count});
}

std::string format_key(const Module& module) {
  return fmt::format("{}, {}, {}, {}", module.format ? to_string(*module.format) : "",
                     summary(module.weight), summary(module.scales), summary(module.offsets));
}

Projection::Projection(std::vector<Module> modules)
    : modules_(std::make_shared<std::vector<Module>>(std::move(modules))),
      wanted_{0, std::ssize(*modules_)} {
  check_shapes(module(), false);
  for (const Module& other : *modules_) check_alike(other, module());
  check_limit(module().weight, rows(), "rows", kMaxWidth);
}

Projection::Projection(const Module& stack, const std::optional<ExpertRange>& wanted)
    : modules_(std::make_shared<std::vector<Module>>(1, stack)) {
  check_shapes(module(), true);
  stacked_ = module().weight->shape[0];
  wanted_ = choose_experts(wanted, stacked_, module().weight.name);
  check_limit(module().weight, rows(), "rows", kMaxWidth);
}

std::int64_t Projection::stored_experts() const { return std::ssize(*modules_) * stacked_; }

MatrixSpec Projection::describe(const DeclaredFormat& declared, const Columns& columns) const {
  check_limit(module().weight, columns.count, "columns", kMaxWidth);
  MatrixSpec spec{importers::solve_format(module(), declared, columns), wanted_.end - wanted_.first,
                  rows(), columns.count, static_cast<bool>(module().bias)};
  for (const Module& each : *modules_) {
    if (each.column_order.empty()) continue;
    if (std::ssize(each.column_order) != stacked_ * columns.count) {
      refuse("{} has an order of {} columns: expected {}", each.weight.name,
             std::ssize(each.column_order), stacked_ * columns.count);
    }
    spec.column_order = ColumnOrder::kPermuted;
  }
  return spec;
}

std::vector<std::int32_t> Projection::column_order(std::int64_t columns) const {
  std::vector<std::int32_t> order((wanted_.end - wanted_.first) * columns);
  auto to = order.begin();
  for (std::int64_t expert = wanted_.first; expert < wanted_.end; ++expert, to += columns) {
    const std::vector<std::int32_t>& own = (*modules_)[expert / stacked_].column_order;
    if (own.empty()) {
      std::iota(to, to + columns, 0);
    } else {
      std::copy_n(own.begin() + expert % stacked_ * columns, columns, to);
    }
  }
  return order;
}

StoredProjection Projection::read(const MatrixSpec& spec) const {
  const auto read_expert = [*this, spec](std::int64_t index, Screening* screening) {
    const std::int64_t expert = wanted_.first + index;
    return Slice{(*modules_)[expert / stacked_], expert % stacked_, stacked_, screening}.read(spec);
  };
  return {spec, read_expert, column_order(spec.is_permuted() ? spec.columns : 0)};
}

}  // namespace switchglu
