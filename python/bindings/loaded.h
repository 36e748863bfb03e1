#pragma once

// What the bindings of `SwitchGLU` and `MoeBlock` share.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <functional>
#include <map>
#include <string>

#include "arrays.h"
#include "core/refuse.h"
#include "switchglu/load_options.h"

namespace switchglu::python {

using NamedArrays = std::map<std::string, nb::handle>;

Weights view_all(Arrays& arrays, const NamedArrays& named);

/// Each name's bytes as a flat NumPy array that owns them, with its type's name and its shape.
nb::dict to_arrays(const OwnedWeights& weights);

/// For the calls that never go through PyTorch's dispatcher.
void refuse_if_watched(nb::handle x, nb::handle scores = nb::none());

/// A PyTorch operator takes only tensors and plain values. So it is given the packed weights and
/// their *layout*: a text under which this keeps a model of the object, for the rest of the
/// process.
template <class Loaded>
class Layouts {
 public:
  /// `model` must not own its weights. They are never read through it.
  static std::string add(const Loaded& model) {
    const std::string layout = fmt::format("switchglu {}: {}", SWITCHGLU_VERSION, to_string(model));
    return models().try_emplace(layout, model).first->first;
  }

  static const Loaded& model(std::string_view layout) {
    const auto found = models().find(layout);
    if (found == models().end()) refuse("no module of this process has the layout '{}'", layout);
    return found->second;
  }

  static Loaded over(Arrays& arrays, nb::handle packed, std::string_view layout) {
    return relocate(model(layout), arrays, packed);
  }

  static Loaded relocate(const Loaded& like, Arrays& arrays, nb::handle packed) {
    const TensorView weights = arrays.view("packed", packed);
    if (weights.bytes() != like.weight_bytes() || weights.device != like.device()) {
      refuse("packed has {} bytes on {}: expected {} on {}", weights.bytes(),
             to_string(weights.device), like.weight_bytes(), to_string(like.device()));
    }
    return like.relocated(weights.data);
  }

 private:
  static auto& models() {
    static std::map<std::string, Loaded, std::less<>> all;
    return all;
  }
};

template <class Loaded>
nb::class_<Loaded> bind_loaded(nb::module_& module, const char* name) {
  nb::class_<Loaded> type(module, name);
  type.def("add_layout", Layouts<Loaded>::add)
      .def(
          "unpack",
          [](const Loaded& loaded, nb::handle packed) {
            Arrays arrays;
            const Loaded source =
                packed.is_none() ? loaded : Layouts<Loaded>::relocate(loaded, arrays, packed);
            OwnedWeights weights;
            unlocked([&] { weights = source.unpack(); });
            return to_arrays(weights);
          },
          nb::arg().none())
      .def("__reduce__",
           [](const Loaded&) {
             throw nb::type_error("cannot pickle repacked weights: keep the checkpoint instead");
           })
      .def("__deepcopy__", [](const Loaded& loaded, nb::handle /*memo*/) { return loaded; })
      .def_prop_ro("num_experts", &Loaded::num_experts)
      .def_prop_ro("hidden_size", &Loaded::hidden_size)
      .def_prop_ro("activation",
                   [](const Loaded& loaded) { return to_string(loaded.activation().kind); })
      .def_prop_ro("swiglu_alpha", [](const Loaded& loaded) { return loaded.activation().alpha; })
      .def_prop_ro("swiglu_limit", [](const Loaded& loaded) { return loaded.activation().limit; })
      .def_prop_ro("weight_bytes", &Loaded::weight_bytes)
      .def_prop_ro("device", [](const Loaded& loaded) { return to_string(loaded.device()); });
  return type;
}

}  // namespace switchglu::python
