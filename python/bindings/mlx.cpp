// Layers that are packed from MLX's arrays, and that MLX calls when it evaluates their results.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "../switchglu/integrations/mlx_lm/extension.h"
#include "bindings.h"
#include "core/common.h"
#include "core/kernel_sink.h"
#include "core/refuse.h"
#include "ops/operands.h"
#include "switchglu/switch_glu.h"

namespace switchglu::python {
namespace {

namespace extension = mlx_extension;

extension::Place place_of(Device device) {
  return device == Device::cpu() ? extension::kCpu : device.index;
}

void* aligned(void* memory) {
  return std::bit_cast<void*>(round_up(std::bit_cast<std::uintptr_t>(memory), kAlignment));
}

class MlxExtension {
 public:
  /// `functions` is the address of the compiled extension's table.
  MlxExtension(std::uintptr_t functions, nb::type_object array_type)
      : functions_(*std::bit_cast<const extension::Functions*>(functions)),
        array_type_(std::move(array_type)) {}

  /// The arrays must be evaluated and contiguous.
  [[nodiscard]] SwitchGLU pack(const std::map<std::string, nb::handle>& arrays,
                               LoadOptions options) const {
    const extension::Place place = place_of(options.device);
    Weights weights;
    for (const auto& [name, array] : arrays) {
      TensorView tensor = describe(name, array, options.device);
      tensor.data = functions_.data(held_by(name, array), place);
      weights.emplace(name, tensor);
    }
    options.allocate = [&](std::size_t bytes) {
      const std::shared_ptr<void> memory = functions_.allocate(bytes + kAlignment, place);
      return std::shared_ptr<void>(memory, aligned(memory.get()));
    };
    const nb::gil_scoped_release released;
    return SwitchGLU::from_weights(weights, "", options);
  }

  /// Makes `y` the lazy result of a call, and returns whether that takes the fused path. Whatever
  /// the layer would refuse is refused now, since MLX evaluates it halfway through a CUDA graph.
  [[nodiscard]] bool defer(const SwitchGLU& layer, nb::handle x, nb::handle indices,
                           nb::handle y) const {
    const TensorView input = describe("x", x, layer.device());
    const TensorView ids = describe("indices", indices, layer.device());
    const Options options = Options::from_environment();
    const Plan plan = plan_call(layer, input, ids, options);
    const MutableTensorView output{nullptr, input.dtype, with_last(ids.shape, layer.hidden_size()),
                                   layer.device()};
    auto launch = [=, workspace_bytes = plan.workspace_bytes](const void* x_data,
                                                              const void* ids_data, void* memory,
                                                              const extension::AddKernel& add) {
      const KernelSink sink([&](const KernelNode& node) {
        add(node.function, node.blocks, node.threads, node.shared_bytes, node.argument);
      });
      void* workspace = aligned(static_cast<std::byte*>(memory) + output.bytes());
      layer.forward(at(x_data, input), at(ids_data, ids), {}, at(memory, output),
                    {workspace, workspace_bytes}, options);
    };
    functions_.defer({place_of(layer.device()), output.bytes() + kAlignment + plan.workspace_bytes,
                      std::move(launch)},
                     held_by("x", x), held_by("indices", indices), held_by("y", y));
    return plan.path == Path::kFused;
  }

 private:
  template <class Void>
  static BasicTensorView<Void> at(Void* data, BasicTensorView<Void> tensor) {
    tensor.data = data;
    return tensor;
  }

  static Plan plan_call(const SwitchGLU& layer, const TensorView& x, const TensorView& indices,
                        const Options& options) {
    if (indices.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
    ids_of("indices", indices);
    const Shape tokens = without_last(indices.shape);
    check_shape("x", x.shape, with_last(tokens, layer.hidden_size()));
    return layer.plan(tokens.elements(), static_cast<int>(indices.shape[-1]), x.dtype, options);
  }

  /// MLX binds its arrays with nanobind too. Its release of nanobind may not be ours, and then no
  /// cast works between the two, but every release keeps the C++ object inside the Python one.
  [[nodiscard]] extension::Array held_by(std::string_view name, nb::handle array) const {
    if (!array.type().is(array_type_)) {
      refuse("{} is a {}: expected an array of MLX", name, nb::inst_name(array).c_str());
    }
    auto* held = nb::inst_ptr<std::byte>(array);
    const auto* object = reinterpret_cast<const std::byte*>(array.ptr());
    if (held <= object || held >= object + Py_TYPE(array.ptr())->tp_basicsize) {
      refuse("{} is not laid out as the arrays of MLX 0.32 are", name);
    }
    return held;
  }

  /// Returns a view without data.
  [[nodiscard]] TensorView describe(std::string_view name, nb::handle array, Device device) const {
    const auto [dtype, extents] = functions_.layout(held_by(name, array));
    TensorView tensor{nullptr, parse_dtype(name, dtype), {}, device};
    for (const int extent : extents) tensor.shape.push_back(extent);
    return tensor;
  }

  const extension::Functions& functions_;
  nb::type_object array_type_;
};

}  // namespace

void bind_mlx(nb::module_& module) {
  nb::class_<MlxExtension>(module, "MlxExtension")
      .def(nb::init<std::uintptr_t, nb::type_object>())
      .def("pack", &MlxExtension::pack)
      .def("defer", &MlxExtension::defer);
}

}  // namespace switchglu::python
