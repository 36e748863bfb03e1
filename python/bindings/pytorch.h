#pragma once

// What a call needs from PyTorch, looked up once. From Python each look-up would cost a good part
// of a kernel's launch.

#include <array>

#include "bindings.h"
#include "dlpack.h"

namespace switchglu::python {

class PyTorch {
 public:
  /// Null until somebody has imported PyTorch. It is never imported here.
  static const PyTorch* find();

  /// Whether `table` serves this object: a tensor or a parameter, but not of a subclass.
  [[nodiscard]] bool serves(nb::handle value) const { return table != nullptr && is_exact(value); }

  /// Whether autograd, a tracer or a subclass has to hear of a call with these arguments.
  [[nodiscard]] bool watches(const nb::tuple& arguments) const;

  const dlpack::Exchange* table = nullptr;
  nb::object empty_like;

 private:
  explicit PyTorch(nb::handle torch);
  [[nodiscard]] bool is_exact(nb::handle value) const {
    return value.type().is(tensor_) || value.type().is(parameter_);
  }
  [[nodiscard]] bool is_tensor(nb::handle value) const;

  nb::object tensor_, parameter_, is_grad_enabled_;
  std::array<nb::object, 3> tracers_;
  nb::str requires_grad_ = nb::steal<nb::str>(PyUnicode_InternFromString("requires_grad"));
};

}  // namespace switchglu::python
