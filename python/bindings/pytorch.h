#pragma once

// What a call needs from PyTorch, looked up once. From Python each look-up would cost a good part
// of a kernel's launch.

#include <nanobind/ndarray.h>

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "bindings.h"

namespace switchglu::python {

namespace dlpack {
struct Exchange;
}  // namespace dlpack

class PyTorch {
 public:
  /// Returns null until somebody has imported PyTorch. It is never imported here.
  static const PyTorch* find();

  /// Returns whether autograd, a tracer or a subclass has to hear of a call with these arguments.
  [[nodiscard]] bool watches(const nb::tuple& arguments) const;

  /// Returns whether PyTorch is tracing, or is inside a transform or forward-mode differentiation.
  [[nodiscard]] bool is_tracing() const;
  [[nodiscard]] bool is_tensor(nb::handle value) const;
  [[nodiscard]] bool needs_gradient(nb::handle value) const;
  /// Tells autograd, which may have saved the tensor for a backward pass, that it changes.
  static void mark_written(nb::handle tensor);

  /// Returns nothing unless it is a contiguous, aligned tensor or parameter, and not of a subclass.
  [[nodiscard]] std::optional<MutableTensorView> borrow(nb::handle value) const;
  /// Makes a tensor as compiled code does. Returns null where PyTorch lacks that function.
  [[nodiscard]] nb::object empty(const Shape& shape, DType dtype, Device device) const;
  /// Takes bytes from the caching allocator, without the cost of a tensor, or returns null
  /// likewise.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes, Device device,
                                               void* stream) const;
  /// Returns the current stream of a GPU that a tensor has been borrowed from.
  [[nodiscard]] void* current_stream(int gpu) const;

 private:
  explicit PyTorch(nb::handle torch);
  [[nodiscard]] bool is_exact(nb::handle value) const {
    return value.type().is(tensor_) || value.type().is(parameter_);
  }
  [[nodiscard]] bool is_current_gpu(Device device) const;

  const dlpack::Exchange* table_ = nullptr;
  nb::object tensor_, parameter_, is_grad_enabled_;
  nb::object empty_cpu_, empty_cuda_, current_gpu_, allocate_,
      free_;  ///< None if PyTorch lacks them
  std::map<DType, nb::object> dtypes_;
  std::array<nb::object, 3> tracers_;
  nb::object forward_ad_;
  nb::str current_level_ = nb::steal<nb::str>(PyUnicode_InternFromString("_current_level"));
  nb::str requires_grad_ = nb::steal<nb::str>(PyUnicode_InternFromString("requires_grad"));
};

}  // namespace switchglu::python
