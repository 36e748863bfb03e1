#include "loaded.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <bit>
#include <memory>
#include <utility>

#include "shutdown.h"

namespace switchglu::python {
namespace {

using nb::literals::operator""_a;

/// `allocate` returns the address of memory that its caller keeps alive.
void set_allocator(LoadOptions& options, const nb::callable& allocate) {
  options.allocate = [allocate](std::size_t bytes) {
    const CallbackScope locked;
    void* memory = std::bit_cast<void*>(nb::cast<std::uintptr_t>(call_python(allocate, bytes)));
    return std::shared_ptr<void>(memory, [](void* /*memory*/) {});
  };
}

void init_options(LoadOptions* self, std::string_view device, std::optional<std::string> mode,
                  std::optional<int> group_size, std::optional<int> bits,
                  const std::optional<std::string>& activation, std::optional<float> swiglu_alpha,
                  std::optional<float> swiglu_limit, bool batch_invariant,
                  std::optional<std::pair<std::int64_t, std::int64_t>> experts) {
  new (self) LoadOptions{
      .device = Device::parse(device),
      .mode = std::move(mode),
      .group_size = group_size,
      .bits = bits,
      .activation = activation ? std::optional(Activation::parse(*activation)) : std::nullopt,
      .swiglu_alpha = swiglu_alpha,
      .swiglu_limit = swiglu_limit,
      .batch_invariant = batch_invariant,
      .experts =
          experts ? std::optional(ExpertRange{experts->first, experts->second}) : std::nullopt};
}

}  // namespace

Weights view_all(Arrays& arrays, const NamedArrays& named) {
  Weights weights;
  for (const auto& [name, array] : named) weights.emplace(name, arrays.view(name, array));
  return weights;
}

nb::dict to_arrays(const OwnedWeights& weights) {
  using Memory = std::shared_ptr<std::byte[]>;
  std::map<const void*, Memory> owners;
  for (const Memory& memory : weights.memory) owners.emplace(memory.get(), memory);
  nb::dict arrays;
  for (const auto& [name, tensor] : weights.tensors) {
    const Memory& memory = owners.at(tensor.data);
    const nb::capsule owner(new Memory(memory),
                            [](void* kept) noexcept { delete static_cast<Memory*>(kept); });
    nb::list shape;
    for (const std::int64_t extent : tensor.shape) shape.append(extent);
    arrays[name.c_str()] =
        nb::make_tuple(nb::ndarray<nb::numpy, std::uint8_t>(memory.get(), {tensor.bytes()}, owner),
                       to_string(tensor.dtype), nb::tuple(shape));
  }
  return arrays;
}

void refuse_if_watched(nb::handle x, nb::handle scores) {
  const PyTorch* pytorch = PyTorch::find();
  if (pytorch == nullptr) return;
  if (pytorch->is_tensor(x) && pytorch->is_tracing()) {
    refuse("PyTorch is tracing or transforming, and cannot see this call: use switchglu.torch");
  }
  for (const auto& [name, value] : {std::pair{"x", x}, std::pair{"scores", scores}}) {
    if (!pytorch->needs_gradient(value)) continue;
    refuse(
        "{} requires grad, but this has no backward pass: call it under torch.no_grad(), or "
        "detach the tensor",
        name);
  }
}

void bind_load_options(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def("__init__", init_options, "device"_a, "mode"_a.none(), "group_size"_a.none(),
           "bits"_a.none(), "activation"_a.none(), "swiglu_alpha"_a.none(), "swiglu_limit"_a.none(),
           "batch_invariant"_a, "experts"_a.none())
      .def_prop_ro("device", [](const LoadOptions& options) { return to_string(options.device); })
      .def("set_allocator", set_allocator);
}

}  // namespace switchglu::python
