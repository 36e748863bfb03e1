#pragma once

// The extension `switchglu._core`. It is private to the package, whose `_core.pyi` describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <bit>
#include <cstdint>
#include <filesystem>
#include <string_view>

#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu::python {

namespace nb = nanobind;

void bind_layer(nb::module_& module);
void bind_gated(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_inspect(nb::module_& module);
void bind_bench(nb::module_& module);

/// Reads a type's name in NumPy and PyTorch. A refusal blames `owner`.
DType parse_dtype(std::string_view owner, std::string_view name);

/// Reads a `View`: address, type, shape, GPU or -1, and the array that owns the memory. Unlike
/// DLPack it costs almost nothing, never waits for a stream, and carries NumPy's bfloat16.
template <class Void = const void>
BasicTensorView<Void> to_tensor(std::string_view name, const nb::tuple& view) {
  const int gpu = nb::cast<int>(view[3]);
  BasicTensorView<Void> tensor{.data = std::bit_cast<Void*>(nb::cast<std::uintptr_t>(view[0])),
                               .dtype = parse_dtype(name, nb::cast<std::string_view>(view[1])),
                               .device = gpu < 0 ? Device::cpu() : Device::cuda(gpu)};
  for (const nb::handle extent : nb::cast<nb::tuple>(view[2])) {
    tensor.shape.push_back(nb::cast<std::int64_t>(extent));
  }
  return tensor;
}

/// Paths arrive as bytes, since a file's name need not be UTF-8.
std::filesystem::path to_path(const nb::bytes& path);

nb::dict to_dict(const Plan& plan);

}  // namespace switchglu::python
