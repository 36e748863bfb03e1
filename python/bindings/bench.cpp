#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <memory>

#include "bench/benchmark.h"
#include "bindings.h"
#include "checkpoint/import.h"
#include "formats/synthetic.h"

namespace switchglu::python {
namespace {

using bench::Benchmark;
using bench::Settings;
using nb::literals::operator""_a;

// In both subjects the loader owns the memory that `stored` points into.

Benchmark of_seed(const GluSpec& spec, const Settings& settings) {
  const auto synthetic = std::make_shared<SyntheticGlu>(spec);
  const auto load = [synthetic](const LoadOptions& placement) {
    LoadOptions options = synthetic->options(placement.device);
    options.allocate = placement.allocate;
    return SwitchGLU::from_weights(synthetic->weights(), SyntheticGlu::kPrefix, options);
  };
  return {{import_glu(synthetic->weights(), SyntheticGlu::kPrefix, synthetic->options()), load},
          settings};
}

Benchmark of_checkpoint(const nb::bytes& path, const std::string& prefix,
                        const Settings& settings) {
  const auto checkpoint = std::make_shared<Checkpoint>(to_path(path));
  const auto load = [checkpoint, file = to_path(path), prefix](const LoadOptions& placement) {
    return SwitchGLU::load(file, prefix, placement);
  };
  return {{import_glu(*checkpoint, prefix, {}), load}, settings};
}

GluSpec make_spec(std::int64_t experts, std::int64_t hidden, std::int64_t width, bool bias,
                  std::string_view activation, std::string_view mode, int bits, int group_size,
                  std::string_view dtype) {
  return make_glu_spec(make_format(mode, bits, group_size, parse_dtype("dtype", dtype)), experts,
                       hidden, width, bias, {.kind = Activation::parse(activation)});
}

nb::list measure(const Benchmark& benchmark, std::int64_t tokens) {
  const bench::Comparison comparison = [&] {
    const nb::gil_scoped_release unlocked;
    return benchmark.measure(tokens);
  }();
  nb::list rows;
  for (const bench::Measurement& path : comparison.paths) {
    nb::dict row = to_dict(path.plan);
    row["seconds"] = path.seconds;
    row["spread"] = path.spread;
    row["error"] = path.error;
    row["weight_bytes"] = comparison.weight_bytes;
    row["read_seconds"] = comparison.read_seconds;
    row["compute_seconds"] = comparison.compute_seconds;
    row["floor_seconds"] = comparison.floor_seconds();
    rows.append(row);
  }
  return rows;
}

}  // namespace

void bind_bench(nb::module_& module) {
  module.attr("MAX_BENCH_TOKENS") = bench::kMaxTokens;
  module.def("make_spec", make_spec, "experts"_a, "hidden"_a, "width"_a, "bias"_a, "activation"_a,
             "mode"_a, "bits"_a, "group_size"_a, "dtype"_a);

  nb::class_<Settings>(module, "BenchSettings")
      .def("__init__", [](Settings* self, std::string_view device, std::string_view dtype,
                          std::int64_t top_k, bool skewed) {
        new (self) Settings{Device::parse(device), parse_dtype("dtype", dtype), top_k, skewed};
      });

  nb::class_<Benchmark>(module, "Benchmark")
      .def_static("of_seed", of_seed)
      .def_static("of_checkpoint", of_checkpoint)
      .def_prop_ro("machine", &Benchmark::machine)
      .def("measure", measure);
}

}  // namespace switchglu::python
