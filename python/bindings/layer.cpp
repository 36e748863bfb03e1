#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdint>
#include <memory>
#include <utility>

#include "bindings.h"
#include "checkpoint/names.h"
#include "core/refuse.h"
#include "switchglu/switch_glu.h"

namespace switchglu::python {
namespace {

using nb::literals::operator""_a;

void init_options(LoadOptions* self, std::string_view device, std::optional<std::string> mode,
                  std::optional<int> group_size, std::optional<int> bits,
                  const std::optional<std::string>& activation, std::optional<float> swiglu_alpha,
                  std::optional<float> swiglu_limit, bool batch_invariant) {
  new (self) LoadOptions{
      .device = Device::parse(device),
      .mode = std::move(mode),
      .group_size = group_size,
      .bits = bits,
      .activation = activation ? std::optional(Activation::parse(*activation)) : std::nullopt,
      .swiglu_alpha = swiglu_alpha,
      .swiglu_limit = swiglu_limit,
      .batch_invariant = batch_invariant};
}

std::vector<std::string> layer_tensors(const std::map<std::string, int>& ranks,
                                       std::string_view prefix) {
  const Catalog catalog(ranks.begin(), ranks.end());
  std::vector<std::string> names;
  for (const ProjectionNames& projection : find_layer(catalog, prefix)) {
    for (const std::string& module : projection.modules) {
      for (const auto& [name, rank] : entries_under(catalog, module)) names.emplace_back(name);
    }
  }
  return names;
}

SwitchGLU load(const nb::bytes& path, std::string_view prefix, const LoadOptions& options) {
  const std::filesystem::path file = to_path(path);
  const nb::gil_scoped_release unlocked;
  return SwitchGLU::load(file, prefix, options);
}

SwitchGLU from_weights(const std::map<std::string, nb::tuple>& views, std::string_view prefix,
                       const LoadOptions& options) {
  Weights weights;
  for (const auto& [name, view] : views) weights.emplace(name, to_tensor(name, view));
  const nb::gil_scoped_release unlocked;
  return SwitchGLU::from_weights(weights, prefix, options);
}

/// What the caller must allocate for `forward`, which makes the rest of the checks.
nb::tuple sizes(const SwitchGLU& layer, const nb::tuple& x, const nb::tuple& indices,
                bool has_scores) {
  const Shape pairs = to_tensor("indices", indices).shape;
  if (pairs.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  std::int64_t tokens = 1;
  nb::list shape;
  for (int axis = 0; axis + 1 < pairs.rank(); ++axis) {
    tokens *= pairs[axis];
    shape.append(pairs[axis]);
  }
  if (!has_scores) shape.append(pairs[-1]);
  shape.append(layer.hidden_size());

  const auto top_k = static_cast<int>(std::min<std::int64_t>(pairs[-1], INT_MAX));
  const Plan plan = layer.plan(tokens, top_k, to_tensor("x", x).dtype);
  // With room to align the workspace, which NumPy's allocator does not do.
  return nb::make_tuple(nb::tuple(shape), plan.workspace_bytes + kAlignment);
}

void forward(const SwitchGLU& layer, const nb::tuple& x, const nb::tuple& indices,
             const std::optional<nb::tuple>& scores, const nb::tuple& y, const nb::tuple& scratch,
             std::uintptr_t stream) {
  const TensorView x_tensor = to_tensor("x", x);
  const TensorView indices_tensor = to_tensor("indices", indices);
  const auto scores_tensor = scores ? std::optional(to_tensor("scores", *scores)) : std::nullopt;
  const MutableTensorView y_tensor = to_tensor<void>("y", y);
  const MutableTensorView room = to_tensor<void>("scratch", scratch);
  Context context{room.data, room.bytes(), std::bit_cast<void*>(stream)};
  std::align(kAlignment, 0, context.workspace, context.workspace_bytes);
  // Read while the interpreter's lock keeps other threads from changing the environment.
  const Options options = Options::from_environment();
  const nb::gil_scoped_release unlocked;
  layer.forward(x_tensor, indices_tensor, scores_tensor, y_tensor, context, options);
}

}  // namespace

void bind_layer(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def("__init__", init_options, "device"_a, "mode"_a.none(), "group_size"_a.none(),
           "bits"_a.none(), "activation"_a.none(), "swiglu_alpha"_a.none(), "swiglu_limit"_a.none(),
           "batch_invariant"_a);

  module.def("layer_tensors", layer_tensors);

  nb::class_<SwitchGLU>(module, "Layer")
      .def_static("load", load)
      .def_static("from_weights", from_weights)
      .def("plan",
           [](const SwitchGLU& layer, std::int64_t tokens, int top_k, std::string_view dtype) {
             return to_dict(layer.plan(tokens, top_k, parse_dtype("dtype", dtype)));
           })
      .def("sizes", sizes)
      .def("forward", forward, "x"_a, "indices"_a, "scores"_a.none(), "y"_a, "scratch"_a,
           "stream"_a)
      .def_prop_ro("num_experts", &SwitchGLU::num_experts)
      .def_prop_ro("hidden_size", &SwitchGLU::hidden_size)
      .def_prop_ro("intermediate_size", &SwitchGLU::intermediate_size)
      .def_prop_ro("weight_bytes", &SwitchGLU::weight_bytes)
      .def_prop_ro("device", [](const SwitchGLU& layer) { return to_string(layer.device()); })
      .def_prop_ro("activation",
                   [](const SwitchGLU& layer) { return to_string(layer.activation().kind); })
      .def_prop_ro("swiglu_alpha", [](const SwitchGLU& layer) { return layer.activation().alpha; })
      .def_prop_ro("swiglu_limit", [](const SwitchGLU& layer) { return layer.activation().limit; });
}

}  // namespace switchglu::python
