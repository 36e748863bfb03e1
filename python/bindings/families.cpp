// What the converter and the integrations know of a model: its family, and how it is quantized.

#include <fmt/format.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "checkpoint/config.h"
#include "families/model_spec.h"
#include "nn/quantization.h"
#include "ops/quantized.h"

namespace switchglu::python {
namespace {

/// Refuses what config.json alone rules out, for its layers or for the whole model.
void check_config(const nb::bytes& text, bool has_decoder) {
  const Config config = Config::of_model(Json::parse({text.c_str(), text.size()}, "config.json"));
  config.check_scheme();
  if (has_decoder) std::ignore = ModelSpec(config);
}

/// Returns what `Model::context_length` will, before any weight is read.
int read_context_length(const nb::bytes& text) {
  const Config config = Config::of_model(Json::parse({text.c_str(), text.size()}, "config.json"));
  return ModelSpec(config).context_length;
}

using NamedShapes = std::vector<std::tuple<std::string, std::vector<int>>>;

/// Returns all of `ModelSpec::tensors` in order, with the names and shapes of MLX's layout.
NamedShapes decoder_tensors(const nb::bytes& text) {
  using enum TensorSpec::Kind;
  const Config config = Config::of_model(Json::parse({text.c_str(), text.size()}, "config.json"));
  const ModelSpec model(config);
  const auto layers = static_cast<int>(model.layers.size());
  NamedShapes tensors;
  for (int layer = 0; layer <= layers; ++layer) {
    const std::string owner = layer < layers ? fmt::format("model.layers.{}", layer) : "model";
    for (const TensorSpec& tensor : model.tensors(layer)) {
      std::vector shape{tensor.rows};
      if (tensor.kind == kMatrix || tensor.kind == kTaps) shape.push_back(tensor.columns);
      if (tensor.kind == kTaps) shape.push_back(1);
      tensors.emplace_back(
          fmt::format("{}.{}{}", owner, tensor.name, tensor.kind == kMatrix ? ".weight" : ""),
          shape);
    }
  }
  return tensors;
}

/// The group size, the bits and the mode.
using FormatFields = std::tuple<int, int, std::string>;

Quantization to_quantization(const FormatFields& fields) {
  const auto& [group_size, bits, mode] = fields;
  return {mode, group_size, bits};
}

std::optional<FormatFields> policy_format(const FormatFields& requested, std::string_view family,
                                          std::string_view role, std::string_view name,
                                          std::int64_t columns) {
  const nn::QuantizationPolicy policy(to_quantization(requested), family);
  const std::optional<Format> format =
      policy.format_for(nn::parse_tensor_role(role), name, columns, DType::kFloat32);
  if (!format) return std::nullopt;
  return FormatFields{format->group_size, format->info().bits, format->info().mode};
}

void check_quantization_error(std::string_view name, const FormatFields& format,
                              std::string_view dtype, bool has_global_scale, double error) {
  nn::check_quantization_error(name,
                               format_of(to_quantization(format), parse_dtype("dtype", dtype)),
                               has_global_scale, error);
}

}  // namespace

void bind_families(nb::module_& module) {
  nb::class_<TensorMap>(module, "TensorMap")
      .def_ro("modules", &TensorMap::modules)
      .def_ro("required", &TensorMap::required)
      .def_ro("experts", &TensorMap::experts)
      .def_ro("router", &TensorMap::router)
      .def_ro("root", &TensorMap::root)
      .def_ro("biased", &TensorMap::biased)
      .def_ro("biased_if", &TensorMap::biased_if)
      .def_ro("has_selection_bias", &TensorMap::has_selection_bias)
      .def_ro("selection_bias", &TensorMap::selection_bias)
      .def_ro("has_draft_layers", &TensorMap::has_draft_layers)
      .def_ro("experts_key", &TensorMap::experts_key)
      .def_ro("intermediate_size_key", &TensorMap::intermediate_size_key)
      .def_ro("top_k_key", &TensorMap::top_k_key);
  nb::class_<MlxTraits>(module, "MlxTraits")
      .def_ro("can_tie", &MlxTraits::can_tie)
      .def_ro("reads_head_dim", &MlxTraits::reads_head_dim)
      .def_ro("unquantized", &MlxTraits::unquantized)
      .def_ro("shifted", &MlxTraits::shifted)
      .def_ro("shift_varies", &MlxTraits::shift_varies)
      .def_ro("needs", &MlxTraits::needs)
      .def_ro("fixed", &MlxTraits::fixed)
      .def_ro("text_type", &MlxTraits::text_type);
  nb::class_<GgufTraits>(module, "GgufTraits")
      .def_ro("interleaves_rope", &GgufTraits::interleaves_rope)
      .def_ro("tiles_value_heads", &GgufTraits::tiles_value_heads);
  nb::class_<Family>(module, "Family")
      .def_ro("name", &Family::name)
      .def_ro("defaults", &Family::defaults)
      .def_ro("tensors", &Family::tensors)
      .def_ro("mlx", &Family::mlx)
      .def_ro("gguf", &Family::gguf);
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.def("families", families, nb::rv_policy::copy);
  module.def("check_config", check_config);
  module.def("read_context_length", read_context_length);
  module.def("decoder_tensors", decoder_tensors);
  module.def("policy_format", policy_format);
  module.def("check_quantization_error", check_quantization_error);
}

}  // namespace switchglu::python
