#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <memory>
#include <utility>

#include "bench/benchmark.h"
#include "bench/floor.h"
#include "bindings.h"
#include "checkpoint/import.h"
#include "core/system.h"
#include "testing/reference.h"
#include "testing/synthetic.h"

namespace switchglu::python {
namespace {

using bench::Benchmark;
using bench::Settings;
using nb::literals::operator""_a;

// In both subjects the loader owns the memory that `stored` points into.

Benchmark of_seed(const ExpertsSpec& spec, const Settings& settings) {
  const auto synthetic = std::make_shared<SyntheticGlu>(spec.banks.front());
  const auto load = [synthetic](const LoadOptions& placement) {
    LoadOptions options = synthetic->options(placement.device);
    options.allocate = placement.allocate;
    options.batch_invariant = placement.batch_invariant;
    options.act_bits = placement.act_bits;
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

ExpertsSpec make_spec(std::int64_t experts, std::int64_t hidden_size,
                      std::int64_t intermediate_size, bool bias, std::string_view activation,
                      std::string_view mode, int bits, int group_size, std::string_view dtype) {
  return {{make_glu_spec(make_format(mode, bits, group_size, parse_dtype("dtype", dtype)), experts,
                         hidden_size, intermediate_size, bias,
                         {.kind = Activation::parse(activation)})}};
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

// The floor's two halves, for a benchmark that brings its own arms and routings.

std::vector<bench::Timer> read_timers(std::string_view device,
                                      const std::vector<std::uintptr_t>& copies,
                                      std::size_t copy_bytes, std::vector<std::size_t> call_bytes) {
  bench::ColdReads reads{
      .copies = {}, .copy_bytes = copy_bytes, .call_bytes = std::move(call_bytes)};
  for (const std::uintptr_t copy : copies)
    reads.copies.push_back(std::bit_cast<const std::byte*>(copy));
  return bench::read_timers(bench::machine_for(Device::parse(device)), reads);
}

std::optional<double> flop_rate(std::string_view device, std::string_view dtype) {
  return bench::machine_for(Device::parse(device)).flop_rate(parse_dtype("dtype", dtype));
}

}  // namespace

void bind_bench(nb::module_& module) {
  module.def("cpu_threads", thread_count);
  module.def("set_cpu_threads", set_thread_count);
  module.def("error_bound", [](std::string_view dtype) {
    return reference::error_bound(parse_dtype("dtype", dtype));
  });
  module.attr("MAX_BENCH_TOKENS") = bench::kMaxTokens;
  module.attr("MAX_WIDTH") = kMaxWidth;
  module.def("make_spec", make_spec, "experts"_a, "hidden_size"_a, "intermediate_size"_a, "bias"_a,
             "activation"_a, "mode"_a, "bits"_a, "group_size"_a, "dtype"_a);

  module.def("read_timers", read_timers);
  module.def("flop_rate", flop_rate);
  module.def("read_rate",
             [](std::string_view device) { return bench::read_rate(Device::parse(device)); });
  module.def("machine_name", [](std::string_view device) {
    return bench::machine_for(Device::parse(device)).name();
  });

  nb::class_<Settings>(module, "BenchSettings")
      .def("__init__",
           [](Settings* self, std::string_view device, std::string_view dtype, std::int64_t top_k,
              bool skewed, bool batch_invariant, std::optional<int> act_bits) {
             new (self) Settings{Device::parse(device),
                                 parse_dtype("dtype", dtype),
                                 top_k,
                                 skewed,
                                 batch_invariant,
                                 act_bits};
           });

  nb::class_<Benchmark>(module, "Benchmark")
      .def_static("of_seed", of_seed)
      .def_static("of_checkpoint", of_checkpoint)
      .def("measure", measure);
}

}  // namespace switchglu::python
