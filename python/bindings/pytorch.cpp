#include "pytorch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/common.h"

namespace switchglu::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;

namespace {
enum Code : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kE4M3 = 10, kE8M0 = 14 };
}  // namespace

struct Exchange {
  struct {
    std::uint32_t major, minor;
  } version;
  const void* older;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  /// Sets a Python error on failure. It may be null.
  int (*borrow)(void* object, Tensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

}  // namespace switchglu::python::dlpack

namespace switchglu::python {
namespace {

constexpr std::array kCodes{
    std::pair{DType::kBFloat16, dlpack::kBFloat}, std::pair{DType::kFloat16, dlpack::kFloat},
    std::pair{DType::kFloat32, dlpack::kFloat},   std::pair{DType::kInt32, dlpack::kInt},
    std::pair{DType::kInt64, dlpack::kInt},       std::pair{DType::kUInt8, dlpack::kUInt},
    std::pair{DType::kUInt32, dlpack::kUInt},     std::pair{DType::kUInt64, dlpack::kUInt},
    std::pair{DType::kE4M3, dlpack::kE4M3},       std::pair{DType::kE8M0, dlpack::kE8M0}};

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  for (const auto& [dtype, code] : kCodes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  return {};
}

bool is_contiguous(const dlpack::Tensor& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

/// None if any step of the way is missing.
nb::object private_function(nb::handle torch, std::initializer_list<const char*> path) {
  nb::object found = torch.attr("_C");
  for (const char* name : path) found = nb::getattr(found, name, nb::none());
  return found;
}

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

}  // namespace

PyTorch::PyTorch(nb::handle torch)
    : tensor_(torch.attr("Tensor")),
      parameter_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      empty_cpu_(private_function(torch, {"_dynamo", "guards", "_empty_strided_cpu"})),
      empty_cuda_(private_function(torch, {"_dynamo", "guards", "_empty_strided_cuda"})),
      current_gpu_(private_function(torch, {"_cuda_getDevice"})),
      allocate_(private_function(torch, {"_cuda_cudaCachingAllocator_raw_alloc"})),
      free_(private_function(torch, {"_cuda_cudaCachingAllocator_raw_delete"})),
      tracers_{private_function(torch, {"_len_torch_dispatch_stack"}),
               private_function(torch, {"_are_functorch_transforms_active"}),
               private_function(torch, {"_is_tracing"})},
      forward_ad_(nb::module_::import_("torch.autograd.forward_ad")) {
  for (const auto& [dtype, code] : kCodes) {
    // Older releases lack some of the types.
    dtypes_[dtype] = nb::getattr(torch, nb::cast(to_string(dtype)), nb::none());
  }
  const nb::object capsule = nb::getattr(tensor_, "__dlpack_c_exchange_api__", nb::none());
  if (!nb::isinstance<nb::capsule>(capsule)) return;
  const auto* offered = static_cast<const dlpack::Exchange*>(nb::cast<nb::capsule>(capsule).data());
  if (offered->version.major == dlpack::kMajorVersion && offered->borrow != nullptr)
    table_ = offered;
}

const PyTorch* PyTorch::find() {
  // Never freed, since the interpreter ends before static objects do.
  static const PyTorch* found = nullptr;
  if (found != nullptr) return found;
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  // Another thread may be halfway through the import.
  if (torch && nb::hasattr(torch, "compile")) found = new PyTorch(torch);
  return found;
}

bool PyTorch::is_tensor(nb::handle value) const {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
}

bool PyTorch::is_tracing() const {
  return std::ranges::any_of(
             tracers_, [](nb::handle is_on) { return !is_on.is_none() && is_true(is_on()); }) ||
         nb::cast<int>(nb::getattr(forward_ad_, current_level_, nb::int_(-1))) >= 0;
}

bool PyTorch::watches(const nb::tuple& arguments) const {
  if (!is_tensor(arguments[0])) return false;
  if (is_tracing()) return true;
  // NOLINTNEXTLINE(modernize-use-ranges): a tuple is not a range
  return std::any_of(arguments.begin(), arguments.end(), [&](nb::handle value) {
    return is_exact(value) ? needs_gradient(value) : is_tensor(value);
  });
}

bool PyTorch::needs_gradient(nb::handle value) const {
  return is_tensor(value) && is_true(value.attr(requires_grad_)) && is_true(is_grad_enabled_());
}

void PyTorch::mark_written(nb::handle tensor) {
  static const nb::handle increment_version =
      nb::object(nb::module_::import_("torch.autograd.graph").attr("increment_version")).release();
  call_python(increment_version, tensor);
}

std::optional<MutableTensorView> PyTorch::borrow(nb::handle value) const {
  if (table_ == nullptr || !is_exact(value)) return {};
  dlpack::Tensor tensor;
  if (table_->borrow(value.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return {};
  }
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  const auto [kind, index] = tensor.device;
  if (!dtype || (kind != dlpack::kCpu && kind != dlpack::kCuda) || !is_contiguous(tensor) ||
      !is_aligned(data, size_of(*dtype))) {
    return {};
  }
  MutableTensorView view{data, *dtype, {}, kind == dlpack::kCpu ? Device() : Device::cuda(index)};
  for (int axis = 0; axis < tensor.ndim; ++axis) view.shape.push_back(tensor.shape[axis]);
  // DLPack cannot say that PyTorch has yet to negate the values. Such a tensor is the imaginary
  // part of a conjugate, so it is contiguous only if it has one element.
  if (view.shape.elements() == 1 && is_true(call_python(value.attr("is_neg")))) return {};
  return view;
}

nb::object PyTorch::empty(const Shape& shape, DType dtype, Device device) const {
  const bool on_gpu = device.kind == Device::Kind::kCuda;
  const nb::object& make = on_gpu ? empty_cuda_ : empty_cpu_;
  const nb::object& type = dtypes_.at(dtype);
  if (make.is_none() || type.is_none() || (on_gpu && !is_current_gpu(device))) return {};
  const nb::object extents = nb::steal(PyTuple_New(shape.rank()));
  const nb::object strides = nb::steal(PyTuple_New(shape.rank()));
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    PyTuple_SetItem(extents.ptr(), axis, PyLong_FromLongLong(shape[axis]));
    PyTuple_SetItem(strides.ptr(), axis, PyLong_FromLongLong(stride));
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return call_python(make, extents, strides, type);
}

std::shared_ptr<void> PyTorch::allocate(std::size_t bytes, Device device, void* stream) const {
  if (allocate_.is_none() || free_.is_none() || !is_current_gpu(device)) return {};
  const nb::object address = call_python(allocate_, bytes, std::bit_cast<std::uintptr_t>(stream));
  return {std::bit_cast<void*>(nb::cast<std::uintptr_t>(address)), [this, address](void*) {
            const nb::object done = nb::steal(PyObject_CallOneArg(free_.ptr(), address.ptr()));
            if (!done) PyErr_WriteUnraisable(free_.ptr());
          }};
}

bool PyTorch::is_current_gpu(Device device) const {
  return device.kind == Device::Kind::kCuda && !current_gpu_.is_none() &&
         nb::cast<int>(current_gpu_()) == device.index;
}

void* PyTorch::current_stream(int gpu) const {
  void* stream = nullptr;
  if (table_->current_stream(dlpack::kCuda, gpu, &stream) != 0) throw nb::python_error();
  return stream;
}

void bind_pytorch(nb::module_& module) {
  module.def("is_watched", [](const nb::tuple& arguments) {
    const PyTorch* pytorch = PyTorch::find();
    return pytorch != nullptr && pytorch->watches(arguments);
  });
}

}  // namespace switchglu::python
