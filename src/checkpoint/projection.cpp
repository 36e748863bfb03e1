#include "checkpoint/projection.h"

#include <array>
#include <cmath>
#include <exception>
#include <utility>

#include "checkpoint/finite.h"
#include "checkpoint/importers/source.h"
#include "core/refuse.h"
#include "core/system.h"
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
  if (module.mode != first.mode) {
    refuse("{} is not in the format of {}: a projection's experts must be alike",
           module.weight.name, first.weight.name);
  }
  for (const auto member : kParts) {
    const Part& part = module.*member;
    const Part& model = first.*member;
    if (summary(part) != summary(model)) {
      refuse("{} is {}, but {} is {}: a projection's experts must be alike", part.name,
             summary(part), model.name, summary(model));
    }
  }
}

void check_limit(const Part& weight, std::int64_t count, std::string_view what, std::int64_t most) {
  if (count > most) refuse("{} has {} {}: expected at most {}", weight.name, count, what, most);
}

/// Matrix `index` of the `count` that a module stacks.
struct Slice {
  const Module& module;
  std::int64_t index, count;

  [[nodiscard]] std::int64_t bytes_of(const Part& part) const {
    return static_cast<std::int64_t>(part->bytes()) / count;
  }

  /// Its share of `part`, with finite values if they have a `type`. A copy advances `room`.
  const std::byte* take(const Part& part, std::optional<DType> type, std::byte*& room) const {
    if (!part) return nullptr;
    const std::int64_t bytes = bytes_of(part);
    const std::byte* data = room;
    if (part.convert) {
      part.convert(index, std::exchange(room, room + bytes));
    } else {
      data = static_cast<const std::byte*>(part->data) +
             index * (part.stride != 0 ? part.stride : bytes);
    }
    if (!type) return data;
    const TensorView share{data, DType::kUInt8, {bytes}};
    if (part.convert || part.stride != 0) {
      check_finite(fmt::format("{}, as matrix {} of it is rearranged,", part.name, index), share,
                   *type);
    } else {
      check_finite(part.name, share, *type, index * bytes / size_of(*type));
    }
    return data;
  }

  [[nodiscard]] float global_scale(const CodecInfo& codec) const {
    const Part& part = module.global_scale;
    if (!part) return 1;
    check_finite(part.name, *part, part->dtype);
    const float stored = read_float(part->data, part->dtype, index % part->shape.elements());
    if (module.global == Module::Global::kFactor) return stored;
    if (module.global == Module::Global::kLargestWeight) return stored / codec.global_scale_divisor;
    if (!std::isfinite(1 / stored)) refuse("{} is {}: expected a divisor", part.name, stored);
    return 1 / stored;
  }

  [[nodiscard]] StoredMatrix read(const Format& format, DType bias_type, std::byte* room) const {
    return {take(module.weight, format.info().code_type, room),
            take(module.scales, format.scale_type, room),
            take(module.offsets, format.offset_type, room), take(module.bias, bias_type, room),
            global_scale(format.info())};
  }

  /// What `read` needs.
  [[nodiscard]] std::int64_t room() const {
    std::int64_t bytes = 0;
    for (const auto part : kParts) bytes += (module.*part).convert ? bytes_of(module.*part) : 0;
    return bytes;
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

Projection::Projection(std::vector<Module> modules)
    : modules_(std::move(modules)), wanted_{0, std::ssize(modules_)} {
  check_shapes(module(), false);
  for (const Module& other : modules_) check_alike(other, module());
  check_limit(module().weight, rows(), "rows", kMaxWidth);
}

Projection::Projection(Module stack, const std::optional<ExpertRange>& wanted)
    : modules_{std::move(stack)} {
  check_shapes(module(), true);
  stacked_ = module().weight->shape[0];
  wanted_ = choose_experts(wanted, stacked_, module().weight.name);
  check_limit(module().weight, rows(), "rows", kMaxWidth);
}

std::int64_t Projection::stored_experts() const { return std::ssize(modules_) * stacked_; }

MatrixSpec Projection::describe(const DeclaredFormat& declared, const mlx::Columns& columns) const {
  check_limit(module().weight, columns.count, "columns", kMaxWidth);
  return {mlx::solve_format(module(), declared, columns), wanted_.end - wanted_.first, rows(),
          columns.count, static_cast<bool>(module().bias)};
}

StoredProjection Projection::read(const MatrixSpec& spec) const {
  StoredProjection stored{spec, std::vector<StoredMatrix>(spec.experts)};
  if (module().bias) stored.bias_type = module().bias->dtype;
  const auto slice = [&](std::int64_t expert) {
    const std::int64_t number = wanted_.first + expert;
    return Slice{modules_[number / stacked_], number % stacked_, stacked_};
  };
  std::vector<std::byte*> rooms(spec.experts);
  for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
    if (const std::int64_t bytes = slice(expert).room()) rooms[expert] = stored.add_storage(bytes);
  }

  std::vector<std::exception_ptr> refusals(spec.experts);
#pragma omp parallel for num_threads(thread_count()) if (stored.storage.size() > 1)
  for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
    try {
      stored.experts[expert] = slice(expert).read(spec.format, stored.bias_type, rooms[expert]);
    } catch (...) {
      refusals[expert] = std::current_exception();
    }
  }
  for (const std::exception_ptr& refusal : refusals) {
    if (refusal) std::rethrow_exception(refusal);
  }
  return stored;
}

}  // namespace switchglu
