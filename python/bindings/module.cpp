#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <exception>
#include <thread>

#include "bindings.h"
#include "core/refuse.h"
#include "ops/backend.h"

namespace switchglu::python {
namespace {

/// A message may quote bytes from a file, which need not be UTF-8.
void raise(PyObject* type, const std::exception& error) {
  const char* text = error.what();
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
  if (message.is_valid()) PyErr_SetObject(type, message.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidInput& error) {
    raise(PyExc_ValueError, error);
  } catch (const FileNotFound& error) {
    raise(PyExc_FileNotFoundError, error);
  }
}

/// Parks threads that would abort in a `noexcept` frame, such as `gil_scoped_release`'s destructor.
/// The handler also serves PyTorch's frames, which release the GIL while they free a result. It is
/// set only when the interpreter begins to exit, and leaves all other failures to the one before.
void park_threads_at_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    static const std::thread::id finalizing_thread = std::this_thread::get_id();
    [[maybe_unused]] static const std::terminate_handler previous = std::set_terminate([] {
      if (Py_IsInitialized() == 0 && std::this_thread::get_id() != finalizing_thread &&
          !std::current_exception()) {
        park_thread();
      }
      previous();
    });
  }));
}

}  // namespace

void park_thread() {
  for (;;) pause();
}

DType parse_dtype(std::string_view owner, std::string_view name) {
  for (const DType dtype :
       {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt64, DType::kInt32,
        DType::kUInt32, DType::kUInt64, DType::kInt8, DType::kUInt8, DType::kE4M3, DType::kE8M0}) {
    if (name == to_string(dtype)) return dtype;
  }
  refuse(
      "{} is {}, which is not supported: values are float32, float16 or bfloat16, indices are "
      "integers, and packed weights are uint32",
      owner, name);
}

std::filesystem::path to_path(const nb::bytes& path) {
  return std::string(path.c_str(), path.size());
}

nb::dict to_dict(const Plan& plan) {
  nb::dict fields;
  fields["path"] = to_string(plan.path);
  fields["kernel"] = plan.kernel;
  fields["reason"] = plan.reason;
  fields["workspace_bytes"] = plan.workspace_bytes;
  return fields;
}

}  // namespace switchglu::python

NB_MODULE(_core, module) {
  namespace python = switchglu::python;
  // PyTorch's dispatcher keeps the operators past the interpreter's end.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  module.def("cuda_device_count", switchglu::cuda_device_count);
  module.def("check_device", [](std::string_view device) {
    switchglu::backend_for(switchglu::Device::parse(device));
  });
  python::park_threads_at_exit();
  python::bind_pytorch(module);
  python::bind_layers(module);
  python::bind_mlx(module);
  python::bind_ops(module);
  python::bind_model(module);
  python::bind_families(module);
  python::bind_checkpoint(module);
  python::bind_bench(module);
}
