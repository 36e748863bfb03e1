#pragma once

// The extension `switchglu._core`. It is private to the package, whose `_core.pyi` describes it.

#include <nanobind/nanobind.h>

#include <filesystem>
#include <string_view>

#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu::python {

namespace nb = nanobind;

void bind_layer(nb::module_& module);
void bind_inspect(nb::module_& module);
void bind_bench(nb::module_& module);

/// Reads a type's name in NumPy and PyTorch. A refusal blames `owner`.
DType parse_dtype(std::string_view owner, std::string_view name);

/// Paths arrive as bytes, since a file's name need not be UTF-8.
std::filesystem::path to_path(const nb::bytes& path);

nb::dict to_dict(const Plan& plan);

}  // namespace switchglu::python
