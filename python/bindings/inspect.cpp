#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "layer/banks.h"
#include "layer_spec.h"

namespace switchglu::python {
namespace {

nb::dict describe(const MatrixSpec& spec) {
  nb::dict fields;
  fields["format"] = to_string(spec.format) + (spec.is_permuted() ? ", act-order" : "");
  fields["mode"] = spec.format.info().mode;
  fields["bits"] = spec.format.info().bits;
  fields["group_size"] = spec.format.group_size;
  fields["bias"] = spec.has_bias;
  return fields;
}

nb::dict describe(const GluSpec& bank) {
  nb::dict fields;
  fields["num_experts"] = bank.experts();
  fields["gate"] = describe(bank.gate);
  fields["up"] = describe(bank.up);
  fields["down"] = describe(bank.down);
  return fields;
}

std::int64_t count_experts(const LayerSpec& layer) {
  std::int64_t count = 0;
  for (const GluSpec& bank : layer.banks) count += bank.experts();
  return count;
}

/// Gate, up and down are those of the largest bank.
nb::dict describe(const LayerSpec& layer) {
  const GluSpec& largest = layer.banks.front();
  std::int64_t bytes = 0;
  nb::list others;
  for (const GluSpec& bank : layer.banks) {
    bytes += bank.experts() * bank.expert_bytes();
    if (&bank != &largest) others.append(describe(bank));
  }
  nb::dict fields = describe(largest);
  fields["num_experts"] = count_experts(layer);
  fields["hidden_size"] = largest.hidden();
  fields["intermediate_size"] = largest.width();
  fields["activation"] = to_string(largest.activation.kind);
  fields["weight_bytes"] = bytes;
  if (!others.empty()) fields["other_experts"] = others;
  return fields;
}

nb::dict plan_call(const LayerSpec& layer, std::int64_t tokens, int top_k, std::string_view dtype,
                   std::string_view device) {
  return to_dict(plan_banks(layer.banks, {.tokens = tokens,
                                          .top_k = top_k,
                                          .dtype = parse_dtype("dtype", dtype),
                                          .device = Device::parse(device),
                                          .options = Options::from_environment()}));
}

}  // namespace

void bind_inspect(nb::module_& module) {
  nb::class_<LayerSpec>(module, "LayerSpec")
      .def_prop_ro("num_experts", count_experts)
      .def("describe", [](const LayerSpec& layer) { return describe(layer); })
      .def("plan", plan_call);
}

}  // namespace switchglu::python
