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
  /// An output is refused where an input would be copied.
  enum class Role : std::uint8_t { kValues, kIndices, kScores, kOutput };

  struct Result {
    MutableTensorView view;
    nb::any array;
  };

  TensorView view(std::string_view name, nb::handle value, Role role = Role::kValues);
  /// Returns nothing for None.
  std::optional<TensorView> optional_view(std::string_view name, nb::handle value,
                                          Role role = Role::kValues);

  Result result(const Shape& shape, DType dtype);
  /// Returns the caller's own array as a result.
  Result output(std::string_view name, nb::handle value);
  Context context(std::size_t workspace_bytes) {
    return {workspace(workspace_bytes), workspace_bytes, stream()};
  }

  /// Runs `call(context)`, which plans and then asks for its workspace. That comes from Python, so
  /// the GIL is released only once it has been allocated.
  template <class Call>
  void run(const Call& call) {
    std::optional<nb::gil_scoped_release> released;
    call(Context{.stream = stream(), .get_workspace = [&](std::size_t bytes) {
                   void* memory = workspace(bytes);
                   released.emplace();
                   return memory;
                 }});
  }
  [[nodiscard]] void* stream() const;

 private:
  void* workspace(std::size_t bytes);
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
