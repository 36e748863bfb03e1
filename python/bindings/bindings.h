#pragma once

// The extension `switchglu._core`. It is private to the package. nanobind generates its stub.

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <filesystem>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "formats/matrix.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu::python {

namespace nb = nanobind;

void bind_pytorch(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_mlx(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_model(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_families(nb::module_& module);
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

/// The shapes and formats of a layer's banks, without their weights.
struct ExpertsSpec {
  std::vector<GluSpec> banks;
};

[[noreturn]] void park_thread();

/// Calls a function that may run Python code, and so give up the GIL and ask for it again.
template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (const abi::__forced_unwind&) {
    park_thread();
  }
}

/// Takes the GIL for a scope, in a callback from code that has released it.
class CallbackScope {
 public:
  CallbackScope() {
    if (Py_IsInitialized() == 0) park_thread();
  }

 private:
  nb::gil_scoped_acquire locked_;
};

}  // namespace switchglu::python
