#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <cstdint>

#include "checkpoint/names.h"
#include "core/refuse.h"
#include "layer/operands.h"
#include "loaded.h"
#include "switchglu/switch_glu.h"

namespace switchglu::python {
namespace {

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
  const nb::gil_scoped_release released;
  return SwitchGLU::load(file, prefix, options);
}

SwitchGLU from_weights(const NamedArrays& named, std::string_view prefix,
                       const LoadOptions& options) {
  Arrays arrays;
  const Weights weights = view_all(arrays, named);
  const nb::gil_scoped_release released;
  return SwitchGLU::from_weights(weights, prefix, options);
}

nb::object run(const SwitchGLU& layer, Arrays& arrays, const TensorView& x, nb::handle indices,
               nb::handle scores) {
  const TensorView ids = arrays.view("indices", indices, Arrays::Role::kIndices);
  const auto factors = arrays.optional_view("scores", scores, Arrays::Role::kScores);
  if (ids.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  const Shape tokens = without_last(ids.shape);
  const auto top_k = static_cast<int>(std::min<std::int64_t>(ids.shape[-1], INT_MAX));
  const Options options = Options::from_environment();
  const Plan plan = layer.plan(tokens.elements(), top_k, x.dtype, options);
  const Arrays::Result y =
      arrays.result(with_last(factors ? tokens : ids.shape, layer.hidden_size()), x.dtype);
  const Context context = arrays.context(plan.workspace_bytes);
  unlocked([&] { layer.forward(x, ids, factors, y.view, context, options); });
  return y.array;
}

nb::object forward(const SwitchGLU& layer, nb::handle x, nb::handle indices, nb::handle scores) {
  refuse_if_watched(x, scores);
  Arrays arrays;
  return run(layer, arrays, arrays.view("x", x), indices, scores);
}

nb::object forward_packed(nb::handle x, nb::handle indices, nb::handle scores, nb::handle packed,
                          std::string_view layout) {
  Arrays arrays;
  const TensorView input = arrays.view("x", x);
  return run(Layouts<SwitchGLU>::over(arrays, packed, layout), arrays, input, indices, scores);
}

}  // namespace

void bind_layer(nb::module_& module) {
  module.def("layer_tensors", layer_tensors);
  define(module, "switch_glu", forward_packed);

  auto type = bind_loaded<SwitchGLU>(module, "Layer");
  define(type, "forward", forward);
  type.def_static("load", load)
      .def_static("from_weights", from_weights)
      .def("plan",
           [](const SwitchGLU& layer, std::int64_t tokens, int top_k, std::string_view dtype) {
             return to_dict(layer.plan(tokens, top_k, parse_dtype("dtype", dtype)));
           })
      .def_prop_ro("intermediate_size", &SwitchGLU::intermediate_size);
}

}  // namespace switchglu::python
