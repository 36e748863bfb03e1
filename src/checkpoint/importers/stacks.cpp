// Modules that hold several matrices. The importers read one matrix, so these are cut up for them.
//
//     a stack    has each tensor of an expert's module under a leading [E], or one value for all
//     gate_up    is one matrix of 2I rows, but may have a scale for each half where it has one for
//                the whole

#include <fmt/format.h>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/operands.h"

namespace switchglu::importers {
namespace {

Shape without_first(const Shape& shape) {
  Shape rest;
  for (int axis = 1; axis < shape.rank(); ++axis) rest.push_back(shape[axis]);
  return rest;
}

/// Returns `tensor[index]`.
TensorView select(const TensorView& tensor, std::int64_t index) {
  const Shape shape = without_first(tensor.shape);
  return {element_at(tensor, index * shape.elements()), tensor.dtype, shape, tensor.device};
}

/// Takes half the rows of a part that has one for each of `weight`'s, unless its importer has.
Part take_half(const Part& part, const Rows& rows, const Part& weight) {
  if (!part || part.convert) return part;
  if (part->shape.rank() == 0 || part->shape[0] != 2 * rows.count) {
    refuse("{} has shape {}: expected {} rows, like {}", part.name, to_string(part->shape),
           2 * rows.count, weight.name);
  }
  const auto row_bytes = static_cast<std::int64_t>(part->bytes()) / part->shape[0];
  TensorView half{bytes_of(part) + rows.first * row_bytes, part->dtype, {rows.count}, part->device};
  for (const std::int64_t extent : without_first(part->shape)) half.shape.push_back(extent);
  if (rows.step == 1) return {part.name, half};
  return {part.name, half, [half, rows, row_bytes](std::int64_t /*index*/, std::byte* to) {
            convert(half.device, CopyStrided::of_rows(rows.count, row_bytes,
                                                      static_cast<const std::byte*>(half.data),
                                                      rows.step * row_bytes, to, row_bytes));
          }};
}

/// Refuses FP8 scales that would also fit halves which each end in a short block of rows.
void check_one_grid(const Source& source, const Part& weight) {
  const Part scales = source.find(source.scales_suffix());
  if (weight->dtype != DType::kE4M3 || !scales || scales->shape.rank() < 2) return;
  const std::int64_t half = weight->shape[0] / 2;
  const std::int64_t count = scales->shape[0];
  const std::int64_t block = solve_block(2 * half, count, source.scheme.block_rows, scales, weight);
  if (half % block == 0 || count != 2 * ceil_div(half, block)) return;
  refuse(
      "{} has blocks of {} rows, which gate and up of {} rows may or may not share: repeat the "
      "scales for smaller blocks, or give gate_proj and up_proj",
      scales.name, block, half);
}

}  // namespace

std::int64_t count_stacked(const Source& stack) {
  const Part codes =
      stack.find(stack.first_of({ggml_suffix(stack), "qweight", "weight_packed", "weight"}));
  if (!codes) refuse("{} is missing", codes.name);
  if (codes->shape.rank() != 3) {
    refuse("{} has shape {}: expected [experts, rows, columns]", codes.name,
           to_string(codes->shape));
  }
  return codes->shape[0];
}

std::vector<std::string> unstack(const Source& stack, std::int64_t experts, Weights& to) {
  std::vector<std::string> modules(experts);
  for (std::int64_t expert = 0; expert < experts; ++expert)
    modules[expert] = fmt::format("{}[{}]", stack.name, expert);
  for (const auto& [name, view] : entries_under(stack.weights, stack.name)) {
    if (is_leftover(name) && !name.ends_with(".weight_shape")) continue;
    const TensorView tensor = *find_part(stack.weights, name);
    const bool is_stacked = tensor.shape.rank() > 0 && tensor.shape[0] == experts;
    if (!is_stacked && tensor.shape.elements() != 1) {
      refuse("{} has shape {}: expected [{}, ...] for as many experts, or one value for all", name,
             to_string(tensor.shape), experts);
    }
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      to.emplace(modules[expert] + name.substr(stack.name.size()),
                 is_stacked ? select(tensor, expert) : tensor);
    }
  }
  return modules;
}

Module import_half(const Source& gate_up, const Half& half) {
  Weights own;
  for (const auto& [name, view] : entries_under(gate_up.weights, gate_up.name)) {
    const bool is_pair = view.shape == Shape{2} && view.data != nullptr &&
                         !name.ends_with(".bias") && !name.ends_with(".weight_shape");
    own.emplace(name, is_pair ? select(view, half.index) : view);
  }
  const Source source{own, gate_up.scheme, gate_up.name, half};
  Module module = import_module(source);
  const Part weight = module.weight;
  if (weight->shape.rank() != 2)
    refuse("{} has shape {}: expected [rows, columns]", weight.name, to_string(weight->shape));
  const Rows rows =
      weight.convert ? half.rows(weight->shape[0]) : source.wanted_rows(weight, weight->shape[0]);
  if (!half.is_interleaved) check_one_grid(source, weight);
  for (Part* part : {&module.weight, &module.scales, &module.offsets, &module.bias}) {
    *part = take_half(*part, rows, weight);
    if (*part) part->name += half.index == 0 ? " (gate's half)" : " (up's half)";
  }
  return module;
}

}  // namespace switchglu::importers
