#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "layer/planner.h"

namespace switchglu::python {
namespace {

nb::dict describe(const MatrixSpec& spec) {
  nb::dict fields;
  fields["format"] = to_string(spec.format);
  fields["mode"] = spec.format.info().mode;
  fields["bits"] = spec.format.info().bits;
  fields["group_size"] = spec.format.group_size;
  fields["bias"] = spec.has_bias;
  return fields;
}

nb::dict describe(const GluSpec& spec) {
  nb::dict fields;
  fields["num_experts"] = spec.experts();
  fields["hidden_size"] = spec.hidden();
  fields["intermediate_size"] = spec.width();
  fields["activation"] = to_string(spec.activation.kind);
  fields["weight_bytes"] = spec.experts() * spec.expert_bytes();
  fields["gate"] = describe(spec.gate);
  fields["up"] = describe(spec.up);
  fields["down"] = describe(spec.down);
  return fields;
}

nb::dict plan_call(const GluSpec& spec, std::int64_t tokens, int top_k, std::string_view dtype,
                   std::string_view device) {
  return to_dict(plan(spec, {.tokens = tokens,
                             .top_k = top_k,
                             .dtype = parse_dtype("dtype", dtype),
                             .device = Device::parse(device),
                             .options = Options::from_environment()}));
}

}  // namespace

void bind_inspect(nb::module_& module) {
  nb::class_<GluSpec>(module, "LayerSpec")
      .def_prop_ro("num_experts", &GluSpec::experts)
      .def("describe", [](const GluSpec& spec) { return describe(spec); })
      .def("plan", plan_call);
}

}  // namespace switchglu::python
