#pragma once

// The extension `switchglu._core`. It is private to the package, whose `_core.pyi` describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <filesystem>
#include <string_view>
#include <type_traits>
#include <utility>

#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu::python {

namespace nb = nanobind;

void bind_pytorch(nb::module_& module);
void bind_load_options(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_block(nb::module_& module);
void bind_gather(nb::module_& module);
void bind_gated(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_model(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_inspect(nb::module_& module);
void bind_bench(nb::module_& module);

/// Reads a type's name in NumPy and PyTorch. A refusal blames `owner`.
DType parse_dtype(std::string_view owner, std::string_view name);

/// Binds a function that checks its own arguments, so that any of them may be None.
template <class Scope, class Result, class... Arguments>
void define(Scope& scope, const char* name, Result (*function)(Arguments...)) {
  const auto bind = [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    scope.def(name, function, (static_cast<void>(kIndex), nb::arg().none())...);
  };
  constexpr std::size_t kSelf = std::is_same_v<Scope, nb::module_> ? 0 : 1;
  bind(std::make_index_sequence<sizeof...(Arguments) - kSelf>());
}

/// Paths arrive as bytes, since a file's name need not be UTF-8.
std::filesystem::path to_path(const nb::bytes& path);

nb::dict to_dict(const Plan& plan);

}  // namespace switchglu::python
