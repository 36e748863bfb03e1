#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "pytorch.h"

namespace switchglu::python {

/// The arrays of one call. The first to be viewed leads: results, workspace and stream come from
/// its library and device. Views last as long as this object, which needs the interpreter's lock.
///
/// Contiguous PyTorch tensors are read directly. The module `_arrays` prepares everything else.
class Arrays {
 public:
  /// Indices and scores may be lists, and are converted from types that the kernels do not read.
  enum class Role : std::uint8_t { kValues, kIndices, kScores };

  struct Result {
    MutableTensorView view;
    nb::object array;
  };

  TensorView view(std::string_view name, nb::handle value, Role role = Role::kValues);
  /// Nothing for None.
  std::optional<TensorView> optional_view(std::string_view name, nb::handle value,
                                          Role role = Role::kValues);

  Result result(const Shape& shape, DType dtype);
  Context context(std::size_t workspace_bytes);
  [[nodiscard]] void* stream() const;

 private:
  MutableTensorView prepare(std::string_view name, nb::handle value, Role role);
  [[nodiscard]] nb::object empty(const Shape& shape, DType dtype) const;

  const PyTorch* pytorch_ = PyTorch::find();
  nb::handle leader_;
  Device device_;
  bool is_direct_ = false;  ///< whether the leader is a tensor that was read as it is
  std::vector<nb::object> copies_;
  std::shared_ptr<void> workspace_;
};

/// Runs `compute` while other Python threads go on. They may change the environment, so `Options`
/// are read before.
template <class Compute>
void unlocked(const Compute& compute) {
  const nb::gil_scoped_release released;
  compute();
}

}  // namespace switchglu::python
