#include "c_api/arguments.h"

#include <array>
#include <cstddef>
#include <cstring>
#include <span>

namespace switchglu::c {
namespace {

/// Returns all the fields, with zero for those that the caller's release lacks.
switchglu_load_options all_fields(const switchglu_load_options* given) {
  switchglu_load_options all{};
  if (given == nullptr) return all;
  if (given->size != sizeof all &&
      given->size != offsetof(switchglu_load_options, quantization_config)) {
    refuse("options.size is {}: expected sizeof(switchglu_load_options), {}", given->size,
           sizeof all);
  }
  std::memcpy(&all, given, given->size);
  return all;
}

}  // namespace

DType dtype_of(switchglu_dtype number) {
  constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE4M3,
                              DType::kE8M0,    DType::kUInt8,   DType::kInt32,    DType::kUInt32,
                              DType::kInt8,    DType::kInt64};
  if (number < 0 || number >= std::ssize(kTypes)) {
    refuse("dtype is {}: expected a constant such as SWITCHGLU_FLOAT32", number);
  }
  return kTypes[number];
}

Device device_of(const char* name) { return name == nullptr ? Device::cpu() : Device::parse(name); }

LoadOptions options_of(const switchglu_load_options* given) {
  const switchglu_load_options all = all_fields(given);
  LoadOptions options{.device = device_of(all.device),
                      .mode = unless_zero(all.mode),
                      .group_size = unless_zero(all.group_size),
                      .bits = unless_zero(all.bits),
                      .swiglu_alpha = unless_zero(all.swiglu_alpha),
                      .swiglu_limit = unless_zero(all.swiglu_limit),
                      .batch_invariant = all.batch_invariant != 0,
                      .act_bits = unless_zero(all.act_bits),
                      .quantization_config = unless_zero(all.quantization_config)};
  if (all.activation != nullptr) options.activation = Activation::parse(all.activation);
  if (const std::int64_t first = all.first_expert; first != 0 || all.expert_count != 0) {
    options.experts = {first, first + all.expert_count};
  }
  if (all.gate_up_order < 0 || all.gate_up_order > SWITCHGLU_INTERLEAVED) {
    refuse("options.gate_up_order is {}: expected 0, SWITCHGLU_GATE_FIRST or SWITCHGLU_INTERLEAVED",
           all.gate_up_order);
  }
  if (all.gate_up_order != 0) options.interleaved = all.gate_up_order == SWITCHGLU_INTERLEAVED;
  return options;
}

Weights weights_of(const switchglu_tensor* tensors, std::size_t count,
                   const switchglu_load_options* options, Device device) {
  const Device home = all_fields(options).tensors_on_device != 0 ? device : Device::cpu();
  Weights weights;
  for (const switchglu_tensor& tensor : std::span(required("tensors", tensors), count)) {
    const std::string_view name = required("a tensor's name", tensor.name);
    if (tensor.rank < 0 || tensor.rank > std::ssize(tensor.shape)) {
      refuse("{} has rank {}: expected 0 to {}", name, tensor.rank, std::size(tensor.shape));
    }
    TensorView view{required(name, tensor.data), dtype_of(tensor.dtype), {}, home};
    for (int axis = 0; axis < tensor.rank; ++axis) view.shape.push_back(tensor.shape[axis]);
    if (!weights.emplace(name, view).second) refuse("{} is given twice", name);
  }
  return weights;
}

RoutingRule rule_of(const switchglu_routing_rule* given) {
  if (required("rule", given)->size != sizeof *given) {
    refuse("rule.size is {}: expected sizeof(switchglu_routing_rule), {}", given->size,
           sizeof *given);
  }
  return {.top_k = given->top_k,
          .scoring = RoutingRule::parse_scoring(unless_zero(given->scoring).value_or("softmax")),
          .normalize = given->normalize != 0,
          .groups = unless_zero(given->groups).value_or(1),
          .top_groups = unless_zero(given->top_groups).value_or(1),
          .scale = static_cast<float>(unless_zero(given->scale).value_or(1))};
}

Routes routes_of(std::int32_t* indices, float* scores, const Shape& shape, Device device) {
  return {{indices, DType::kInt32, shape, device}, {scores, DType::kFloat32, shape, device}};
}

}  // namespace switchglu::c
