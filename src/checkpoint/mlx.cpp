#include "checkpoint/mlx.h"

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/finite.h"
#include "core/refuse.h"
#include "switchglu/plan.h"

namespace switchglu::mlx {
namespace {

using Suffix = std::pair<std::string_view, Part Module::*>;
constexpr std::array kSuffixes{
    Suffix{"weight", &Module::weight},
    Suffix{"scales", &Module::scales},
    Suffix{"biases", &Module::offsets},
    Suffix{"bias", &Module::bias},
    Suffix{"global_scale", &Module::global_scale},
};

void check_readable(const std::string& name, const TensorView& tensor) {
  if (tensor.device.kind != Device::Kind::kCpu) {
    refuse("{} is on {}: expected weights in host memory", name, to_string(tensor.device));
  }
  if (tensor.bytes() == 0) refuse("{} has shape {}, which is empty", name, to_string(tensor.shape));
  if (tensor.data == nullptr) refuse("{} has elements, but its data is null", name);
}

Module find_module(const Weights& weights, std::string_view name) {
  Module module;
  for (const auto& [suffix, part] : kSuffixes) (module.*part).name = join_name(name, suffix);
  for (const auto& entry : entries_under(weights, name)) {
    const auto* suffix = std::ranges::find_if(
        kSuffixes, [&](const Suffix& known) { return (module.*known.second).name == entry.first; });
    if (suffix == kSuffixes.end()) {
      refuse("{} is not part of an MLX module: expected weight, scales, biases, bias or {}",
             entry.first, kSuffixes.back().first);
    }
    check_readable(entry.first, entry.second);
    (module.*suffix->second).tensor = &entry.second;
  }
  if (!module.weight) refuse("{} is missing", module.weight.name);
  return module;
}

void check_shape(const Part& part, const Shape& expected, const Part& model) {
  if (part && part->shape != expected) {
    refuse("{} has shape {}: expected {} to match {}", part.name, to_string(part->shape),
           to_string(expected), model.name);
  }
}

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
  for (const auto& [suffix, member] : kSuffixes) {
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

void check_values(const Module& module, const Format& format) {
  if (const auto type = format.info().code_type) {
    check_finite(module.weight.name, *module.weight.tensor, *type);
  }
  if (module.scales) check_finite(module.scales.name, *module.scales.tensor, format.scale_type);
  for (const Part* part : {&module.offsets, &module.bias, &module.global_scale}) {
    if (*part) check_finite(part->name, *part->tensor, part->tensor->dtype);
  }
}

/// Matrix `index` of the `count` that the module stacks.
StoredMatrix matrix_of(const Module& module, const CodecInfo& codec, std::int64_t index,
                       std::int64_t count) {
  const auto slice = [&](const Part& part) -> const std::byte* {
    if (!part) return nullptr;
    const auto bytes = static_cast<std::int64_t>(part->bytes());
    return static_cast<const std::byte*>(part->data) + bytes / count * index;
  };
  StoredMatrix matrix{slice(module.weight), slice(module.scales), slice(module.offsets),
                      slice(module.bias)};
  if (const Part& scale = module.global_scale) {
    const float stored = read_float(scale->data, scale->dtype, index % scale->shape.elements());
    matrix.global_scale = stored / codec.global_scale_divisor;
  }
  return matrix;
}

}  // namespace

Projection::Projection(const Weights& weights, const ProjectionNames& names) {
  for (const std::string& name : names.modules) modules_.push_back(find_module(weights, name));
  check_shapes(module(), names.is_stacked);
  for (const Module& other : modules_) check_alike(other, module());
  if (names.is_stacked) experts_per_module_ = module().weight->shape[0];
  check_limit(module().weight, experts(), "experts", kMaxExperts);
  check_limit(module().weight, rows(), "rows", kMaxWidth);
}

std::int64_t Projection::experts() const { return std::ssize(modules_) * experts_per_module_; }

MatrixSpec Projection::describe(const DeclaredFormat& declared, const Columns& columns) const {
  check_limit(module().weight, columns.count, "columns", kMaxWidth);
  return {solve_format(module(), declared, columns), experts(), rows(), columns.count,
          static_cast<bool>(module().bias)};
}

StoredProjection Projection::read(const MatrixSpec& spec) const {
  StoredProjection stored{.spec = spec, .experts = {}};
  if (module().bias) stored.bias_type = module().bias->dtype;
  for (const Module& each : modules_) {
    check_values(each, spec.format);
    for (std::int64_t index = 0; index < experts_per_module_; ++index) {
      stored.experts.push_back(matrix_of(each, spec.format.info(), index, experts_per_module_));
    }
  }
  return stored;
}

}  // namespace switchglu::mlx
