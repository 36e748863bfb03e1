#include "arrays.h"

#include <bit>
#include <map>
#include <memory>
#include <utility>

#include "ops/operands.h"

namespace switchglu::python {
namespace {

nb::handle helper(const char* name) {
  return nb::object(nb::module_::import_("switchglu._arrays").attr(name)).release();
}

/// Returns a device's largest workspace so far, for the next call that finds it free. The
/// interpreter's lock guards it. It is never freed, since PyTorch's allocator ends before static
/// objects do.
template <class Allocate>
std::shared_ptr<void> kept_workspace(Device device, std::size_t bytes, const Allocate& allocate) {
  struct Kept {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };
  static auto& all = *new std::map<std::pair<Device::Kind, int>, Kept>;
  Kept& kept = all[{device.kind, device.index}];
  if (kept.memory.use_count() > 1) return allocate();
  if (kept.memory && kept.bytes >= bytes) return kept.memory;
  // PyTorch may release the interpreter's lock while it frees or allocates, so that happens only to
  // locals, and `kept` changes in swaps.
  Kept local;
  std::swap(kept, local);
  local = {};
  local = {allocate(), bytes};
  std::shared_ptr<void> memory = local.memory;
  std::swap(kept, local);
  return memory;
}

bool suits(DType dtype, Arrays::Role role) {
  if (role == Arrays::Role::kIndices) return dtype != DType::kUInt8;
  return role != Arrays::Role::kScores || (dtype != DType::kInt32 && dtype != DType::kInt64);
}

}  // namespace

TensorView Arrays::view(std::string_view name, nb::handle value, Role role) {
  const bool leads = !leader_;
  if (leads) leader_ = value;
  const TensorView view = as_input(prepare(name, value, role));
  if (leads) {
    device_ = view.device;
    is_direct_ = copies_.empty();
  }
  return view;
}

std::optional<TensorView> Arrays::optional_view(std::string_view name, nb::handle value,
                                                Role role) {
  return value.is_none() ? std::nullopt : std::optional(view(name, value, role));
}

MutableTensorView Arrays::prepare(std::string_view name, nb::handle value, Role role) {
  const auto direct = pytorch_ != nullptr ? pytorch_->borrow(value) : std::nullopt;
  if (direct && suits(direct->dtype, role)) return *direct;
  static const nb::handle make_view = helper("view");
  const nb::object fields = call_python(make_view, name, value, static_cast<int>(role), leader_);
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
  if (is_direct_) {
    if (nb::object tensor = pytorch_->empty(shape, dtype, device_)) return tensor;
  }
  static const nb::handle make_empty = helper("empty");
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return call_python(make_empty, leader_, extents, to_string(dtype));
}

Arrays::Result Arrays::result(const Shape& shape, DType dtype) {
  const nb::object array = empty(shape, dtype);
  return {prepare("the result", array, Role::kValues), nb::borrow<nb::any>(array)};
}

Arrays::Result Arrays::output(std::string_view name, nb::handle value) {
  const MutableTensorView view = prepare(name, value, Role::kOutput);
  if (pytorch_ != nullptr && pytorch_->is_tensor(value)) PyTorch::mark_written(value);
  return {view, nb::borrow<nb::any>(value)};
}

void* Arrays::workspace(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (device_ == Device::cpu()) {
    // Touching fresh pages can take as long as the call itself.
    workspace_ = kept_workspace(device_, bytes, [&] { return allocate(device_, bytes); });
  } else if (is_direct_) {
    // Allocating is a good part of a short call. No graph can capture the default stream.
    constexpr std::size_t kMaxKept = 1 << 20;
    void* current = stream();
    const auto allocate = [&] { return pytorch_->allocate(bytes, device_, current); };
    workspace_ = current == nullptr && bytes <= kMaxKept ? kept_workspace(device_, bytes, allocate)
                                                         : allocate();
  }
  if (workspace_) return workspace_.get();
  const Result room = result({static_cast<std::int64_t>(bytes)}, DType::kUInt8);
  copies_.push_back(room.array);
  return room.view.data;
}

void* Arrays::stream() const {
  if (device_ == Device::cpu()) return nullptr;
  if (is_direct_) return pytorch_->current_stream(device_.index);
  static const nb::handle stream_of = helper("stream");
  return std::bit_cast<void*>(nb::cast<std::uintptr_t>(call_python(stream_of, leader_)));
}

}  // namespace switchglu::python
