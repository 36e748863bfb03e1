#pragma once

// These functions check the C API's arguments, and convert them to the C++ API's.

#include <optional>
#include <string_view>

#include "core/refuse.h"
#include "switchglu/c_api.h"
#include "switchglu/load_options.h"
#include "switchglu/route.h"

namespace switchglu::c {

template <class T>
T* required(std::string_view name, T* pointer) {
  if (pointer == nullptr) refuse("{} is null", name);
  return pointer;
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

DType dtype_of(switchglu_dtype number);
Device device_of(const char* name);
/// Takes null, and the shorter options of a program that was built for an earlier release.
LoadOptions options_of(const switchglu_load_options* given);
/// The tensors are on `device` if `options` says so, and otherwise on the host.
Weights weights_of(const switchglu_tensor* tensors, std::size_t count,
                   const switchglu_load_options* options, Device device);
RoutingRule rule_of(const switchglu_routing_rule* given);
Routes routes_of(std::int32_t* indices, float* scores, const Shape& shape, Device device);

}  // namespace switchglu::c
