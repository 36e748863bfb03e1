#include "arrays.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include "core/arithmetic.h"
#include "layer/operands.h"

namespace switchglu::python {
namespace {

nb::handle helper(const char* name) {
  return nb::object(nb::module_::import_("switchglu._arrays").attr(name)).release();
}

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  static constexpr std::array kCodes{
      std::pair{DType::kBFloat16, dlpack::kBFloat}, std::pair{DType::kFloat16, dlpack::kFloat},
      std::pair{DType::kFloat32, dlpack::kFloat},   std::pair{DType::kInt32, dlpack::kInt},
      std::pair{DType::kInt64, dlpack::kInt},       std::pair{DType::kUInt8, dlpack::kUInt},
      std::pair{DType::kUInt32, dlpack::kUInt},     std::pair{DType::kUInt64, dlpack::kUInt},
      std::pair{DType::kE4M3, dlpack::kE4M3},       std::pair{DType::kE8M0, dlpack::kE8M0}};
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

bool suits(DType dtype, Arrays::Role role) {
  if (role == Arrays::Role::kIndices) return dtype != DType::kUInt8;
  return role != Arrays::Role::kScores || (dtype != DType::kInt32 && dtype != DType::kInt64);
}

/// A tensor that the kernels can read as it is.
std::optional<MutableTensorView> borrow(const PyTorch* pytorch, nb::handle value,
                                        Arrays::Role role) {
  if (pytorch == nullptr || !pytorch->serves(value)) return {};
  dlpack::Tensor tensor;
  if (pytorch->table->borrow(value.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return {};
  }
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  const auto [kind, index] = tensor.device;
  if (!dtype || !suits(*dtype, role) || (kind != dlpack::kCpu && kind != dlpack::kCuda) ||
      !is_contiguous(tensor) || !is_aligned(data, size_of(*dtype))) {
    return {};
  }
  MutableTensorView view{data, *dtype, {}, kind == dlpack::kCpu ? Device() : Device::cuda(index)};
  for (int axis = 0; axis < tensor.ndim; ++axis) view.shape.push_back(tensor.shape[axis]);
  return view;
}

}  // namespace

TensorView Arrays::view(std::string_view name, nb::handle value, Role role) {
  const bool leads = !leader_;
  if (leads) leader_ = value;
  const TensorView view = as_input(prepare(name, value, role));
  if (leads) {
    first_ = view;
    is_direct_ = copies_.empty();
  }
  return view;
}

std::optional<TensorView> Arrays::optional_view(std::string_view name, nb::handle value,
                                                Role role) {
  return value.is_none() ? std::nullopt : std::optional(view(name, value, role));
}

MutableTensorView Arrays::prepare(std::string_view name, nb::handle value, Role role) {
  if (const auto direct = borrow(pytorch_, value, role)) return *direct;
  static const nb::handle kView = helper("view");
  const nb::object fields = kView(name, value, static_cast<int>(role), leader_);
  copies_.push_back(fields);
  const int gpu = nb::cast<int>(fields[3]);
  MutableTensorView view{.data = std::bit_cast<void*>(nb::cast<std::uintptr_t>(fields[0])),
                         .dtype = parse_dtype(name, nb::cast<std::string_view>(fields[1])),
                         .device = gpu < 0 ? Device::cpu() : Device::cuda(gpu)};
  for (const nb::handle extent : nb::object(fields[2])) {
    view.shape.push_back(nb::cast<std::int64_t>(extent));
  }
  return view;
}

nb::object Arrays::empty(const Shape& shape, DType dtype) const {
  if (is_direct_ && dtype == first_.dtype && shape == first_.shape) {
    return pytorch_->empty_like(leader_);  // the quickest of PyTorch's ways
  }
  static const nb::handle kEmpty = helper("empty");
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return kEmpty(leader_, extents, to_string(dtype));
}

Arrays::Result Arrays::result(const Shape& shape, DType dtype) {
  const nb::object array = empty(shape, dtype);
  return {prepare("the result", array, Role::kValues), array};
}

void* Arrays::borrow_memory(std::size_t bytes) {
  auto extent = static_cast<std::int64_t>(bytes);
  if (is_direct_) {
    dlpack::Tensor prototype{
        .device = {first_.device == Device::cpu() ? dlpack::kCpu : dlpack::kCuda,
                   first_.device.index},
        .ndim = 1,
        .dtype = {dlpack::kUInt, 8, 1},
        .shape = &extent};
    dlpack::OwnedTensor* owned = nullptr;
    // On failure the slower way below raises PyTorch's own exception.
    const auto ignore = [](void*, const char*, const char*) {};
    if (pytorch_->table->allocate(&prototype, &owned, nullptr, ignore) == 0) {
      workspace_ = std::shared_ptr<dlpack::OwnedTensor>(owned, owned->release);
      return owned->tensor.data;
    }
  }
  const Result memory = result({extent}, DType::kUInt8);
  copies_.push_back(memory.array);
  return memory.view.data;
}

Context Arrays::context(std::size_t workspace_bytes) {
  if (workspace_bytes == 0) return {.stream = stream()};
  // With room to align the workspace, which NumPy's allocator does not do.
  const std::size_t bytes = workspace_bytes + kAlignment;
  Context context{borrow_memory(bytes), bytes, stream()};
  std::align(kAlignment, 0, context.workspace, context.workspace_bytes);
  return context;
}

void* Arrays::stream() const {
  void* stream = nullptr;
  if (first_.device == Device::cpu()) return stream;
  if (is_direct_) {
    if (pytorch_->table->current_stream(dlpack::kCuda, first_.device.index, &stream) != 0) {
      throw nb::python_error();
    }
    return stream;
  }
  static const nb::handle kStream = helper("stream");
  return std::bit_cast<void*>(nb::cast<std::uintptr_t>(kStream(leader_)));
}

}  // namespace switchglu::python
