#include "pytorch.h"

#include <algorithm>

namespace switchglu::python {
namespace {

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

}  // namespace

PyTorch::PyTorch(nb::handle torch)
    : empty_like(torch.attr("empty_like")),
      tensor_(torch.attr("Tensor")),
      parameter_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      tracers_{torch.attr("_C").attr("_len_torch_dispatch_stack"),
               torch.attr("_C").attr("_are_functorch_transforms_active"),
               torch.attr("_C").attr("_is_tracing")} {
  const nb::object capsule = nb::getattr(tensor_, "__dlpack_c_exchange_api__", nb::none());
  if (!nb::isinstance<nb::capsule>(capsule)) return;
  const auto* offered = static_cast<const dlpack::Exchange*>(nb::cast<nb::capsule>(capsule).data());
  if (offered->version.major == dlpack::kMajorVersion && offered->borrow != nullptr)
    table = offered;
}

const PyTorch* PyTorch::find() {
  // Never freed, since the interpreter ends before static objects do.
  static const PyTorch* found = nullptr;
  if (found != nullptr) return found;
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  // Another thread may be halfway through the import.
  if (torch && nb::hasattr(torch, "nn")) found = new PyTorch(torch);
  return found;
}

bool PyTorch::is_tensor(nb::handle value) const {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
}

bool PyTorch::watches(const nb::tuple& arguments) const {
  if (!is_tensor(arguments[0])) return false;
  if (std::ranges::any_of(tracers_, [](nb::handle is_on) { return is_true(is_on()); })) return true;
  const bool differentiates = is_true(is_grad_enabled_());
  return std::any_of(arguments.begin(), arguments.end(), [&](nb::handle value) {
    return is_exact(value) ? differentiates && is_true(value.attr(requires_grad_))
                           : is_tensor(value);
  });
}

void bind_pytorch(nb::module_& module) {
  module.def("is_watched", [](const nb::tuple& arguments) {
    const PyTorch* pytorch = PyTorch::find();
    return pytorch != nullptr && pytorch->watches(arguments);
  });
}

}  // namespace switchglu::python
