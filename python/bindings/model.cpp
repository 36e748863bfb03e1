#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <tuple>
#include <utility>

#include "bench/random_model.h"
#include "bindings.h"
#include "formats/format.h"
#include "switchglu/batcher.h"

namespace switchglu::python {
namespace {

using nb::literals::operator""_a;
using Progress = std::optional<nb::callable>;
using QuantizationFields =
    std::tuple<std::optional<int>, std::optional<int>, std::string, std::optional<float>>;
using FormatFields = std::tuple<std::string, int, int>;

/// `progress` must outlive the result.
ModelOptions to_options(std::string_view device, const std::optional<std::string>& dtype,
                        bool batch_invariant, std::optional<int> act_bits, const Progress& progress,
                        std::optional<std::size_t> gpu_memory) {
  return {.device = Device::parse(device),
          .dtype = dtype ? std::optional(parse_dtype("dtype", *dtype)) : std::nullopt,
          .batch_invariant = batch_invariant,
          .progress =
              [&progress](int loaded, int layers) {
                if (!progress) return;
                const CallbackScope locked;
                call_python(*progress, loaded, layers);
              },
          .act_bits = act_bits,
          .gpu_memory = gpu_memory};
}

Model load(const nb::bytes& path, std::string_view device, const std::optional<std::string>& dtype,
           const std::optional<QuantizationFields>& quantization, bool batch_invariant,
           std::optional<int> act_bits, const Progress& progress,
           std::optional<std::size_t> gpu_memory) {
  ModelOptions options = to_options(device, dtype, batch_invariant, act_bits, progress, gpu_memory);
  if (quantization) {
    const auto& [group_size, bits, mode, global_scale] = *quantization;
    options.quantization = Quantization{mode, group_size, bits, global_scale};
  }
  const std::filesystem::path folder = to_path(path);
  const nb::gil_scoped_release released;
  return Model::load(folder, options);
}

/// Gives the bytes on the device, those in host memory, and those that the device has left.
std::tuple<std::size_t, std::size_t, std::size_t> place(const nb::bytes& path,
                                                        std::string_view device,
                                                        std::optional<std::size_t> gpu_memory) {
  const Placement placement =
      Model::place(to_path(path), {.device = Device::parse(device), .gpu_memory = gpu_memory});
  return {placement.device_bytes, placement.host_bytes, placement.spare_bytes};
}

Model of_seed(std::string_view config, std::string_view device,
              const std::optional<std::string>& dtype, const FormatFields& experts,
              const FormatFields& others, bool batch_invariant, std::optional<int> act_bits,
              const Progress& progress, std::optional<std::size_t> gpu_memory) {
  const ModelOptions options =
      to_options(device, dtype, batch_invariant, act_bits, progress, gpu_memory);
  const DType stored = options.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  const auto to_format = [&](const FormatFields& fields) {
    const auto& [mode, bits, group_size] = fields;
    return make_format(mode, bits, group_size, stored);
  };
  const nb::gil_scoped_release released;
  return bench::random_model(config, {to_format(experts), to_format(others), stored}, options);
}

std::vector<float> logits(const Model& model, const std::vector<int>& prompt) {
  const Options options = Options::from_environment();
  const nb::gil_scoped_release released;
  return model.logits(prompt, options);
}

void init_reader(LogitReader* self, const Model& model, const std::vector<int>& prompt, int first) {
  new (self) LogitReader(model, prompt, first);
}

nb::ndarray<nb::numpy, float, nb::ndim<1>> next_logits(LogitReader& reader) {
  using Logits = std::vector<float>;
  auto logits = [&] {
    const nb::gil_scoped_release released;
    return std::make_unique<Logits>(reader.next());
  }();
  Logits& values = *logits;
  const nb::capsule owner(logits.release(),
                          [](void* owned) noexcept { delete static_cast<Logits*>(owned); });
  return {values.data(), {values.size()}, owner};
}

std::vector<std::uint32_t> words_of(const nb::bytes& mask) {
  std::vector<std::uint32_t> words(mask.size() / sizeof(std::uint32_t));
  std::copy_n(mask.c_str(), std::span(words).size_bytes(), reinterpret_cast<char*>(words.data()));
  return words;
}

void init_sampling(Sampling* self, std::optional<float> temperature, std::optional<int> top_k,
                   std::optional<float> top_p, std::optional<float> min_p,
                   std::optional<std::uint64_t> seed, std::optional<float> repetition_penalty,
                   float presence_penalty, float frequency_penalty,
                   std::map<int, float> logit_bias) {
  new (self) Sampling{temperature,
                      top_k,
                      top_p,
                      min_p,
                      seed,
                      repetition_penalty,
                      presence_penalty,
                      frequency_penalty,
                      std::move(logit_bias)};
}

void init_request(Generation* self, std::vector<int> prompt, int max_tokens,
                  const Sampling& sampling, bool ignore_eos, std::optional<int> log_probs,
                  bool scores_prompt, const nb::bytes& allowed,
                  std::optional<std::string> cache_salt) {
  new (self) Generation{std::move(prompt), max_tokens,    sampling,          ignore_eos,
                        log_probs,         scores_prompt, words_of(allowed), std::move(cache_salt)};
}

/// Gives the cached tokens and the log-probabilities, by id.
auto details(const Batcher& batcher) {
  using LogProb = std::pair<float, std::vector<std::pair<int, float>>>;
  std::map<Batcher::Id, std::pair<int, std::vector<LogProb>>> all;
  for (const Batcher::Details& each : batcher.details()) {
    auto& [cached, log_probs] = all[each.id];
    cached = each.cached_tokens;
    for (const auto& [value, top] : each.log_probs) log_probs.emplace_back(value, top);
  }
  return all;
}

auto step(Batcher& batcher) {
  constexpr std::array<std::optional<std::string_view>, 4> kFinishes{std::nullopt, "stop", "length",
                                                                     "error"};
  const nb::gil_scoped_release released;
  std::vector<std::tuple<Batcher::Id, int, std::optional<std::string_view>>> outputs;
  for (const auto& [id, token, finish] : batcher.step()) {
    outputs.emplace_back(id, token, kFinishes.at(static_cast<int>(finish)));
  }
  return outputs;
}

auto profile(const Batcher& batcher) {
  const auto [prefill, decode] = batcher.profile();
  std::map<std::string, std::map<std::string, double>> phases;
  if (prefill.steps + decode.steps == 0) return phases;
  for (const auto& [name, phase] : {std::pair{"prefill", prefill}, std::pair{"decode", decode}}) {
    phases[name] = {{"tokens", phase.tokens}, {"attention", phase.attention},
                    {"router", phase.router}, {"experts", phase.experts},
                    {"head", phase.head},     {"distinct_experts", phase.distinct_experts}};
  }
  return phases;
}

}  // namespace

void bind_model(nb::module_& module) {
  module.attr("MAX_SEQUENCES") = BatcherLimits::kMostSequences;
  module.attr("MAX_DRAFTS") = BatcherLimits::kMaxDrafts;

  nb::class_<LogitReader>(module, "LogitReader")
      .def("__init__", init_reader)
      .def("next", next_logits);

  nb::class_<Model>(module, "Model")
      .def_static("load", load, "path"_a, "device"_a, "dtype"_a.none(), "quantization"_a.none(),
                  "batch_invariant"_a, "act_bits"_a.none(), "progress"_a.none(),
                  "gpu_memory"_a = nb::none())
      .def_static("of_seed", of_seed, "config"_a, "device"_a, "dtype"_a.none(), "experts"_a,
                  "others"_a, "batch_invariant"_a, "act_bits"_a.none(), "progress"_a.none(),
                  "gpu_memory"_a = nb::none())
      .def_static("place", place, "path"_a, "device"_a, "gpu_memory"_a.none())
      .def("logits", logits)
      .def("draft_logits",
           [](const Model& model, const std::vector<int>& prompt) {
             return model.draft_logits(prompt);
           })
      .def("paths",
           [](const Model& model, std::int64_t tokens) {
             std::vector<std::string_view> paths;
             std::ranges::transform(model.plan(tokens), std::back_inserter(paths),
                                    [](const Plan& plan) { return to_string(plan.path); });
             return paths;
           })
      .def_prop_ro("family", &Model::family)
      .def_prop_ro("vocab_size", &Model::vocab_size)
      .def_prop_ro("context_length", &Model::context_length)
      .def_prop_ro("eos_ids", &Model::eos_ids)
      .def_prop_ro("ignored_settings", &Model::ignored_settings)
      .def_prop_ro("has_mtp_head", &Model::has_mtp_head)
      .def_prop_ro("device", [](const Model& model) { return to_string(model.device()); })
      .def_prop_ro("dtype", [](const Model& model) { return to_string(model.dtype()); })
      .def_prop_ro("weight_bytes", &Model::weight_bytes)
      .def_prop_ro("host_bytes", &Model::host_bytes)
      .def_prop_ro("token_bytes", &Model::token_bytes);

  nb::class_<Sampling>(module, "Sampling")
      .def("__init__", init_sampling, "temperature"_a.none(), "top_k"_a.none(), "top_p"_a.none(),
           "min_p"_a.none(), "seed"_a.none(), "repetition_penalty"_a.none(), "presence_penalty"_a,
           "frequency_penalty"_a, "logit_bias"_a);
  nb::class_<Generation>(module, "Request")
      .def("__init__", init_request, "prompt"_a, "max_tokens"_a, "sampling"_a, "ignore_eos"_a,
           "log_probs"_a.none(), "scores_prompt"_a, "allowed"_a, "cache_salt"_a.none());

  nb::class_<Batcher::Drafts>(module, "Drafts")
      .def_ro("by_mtp_head", &Batcher::Drafts::by_mtp_head)
      .def_ro("made", &Batcher::Drafts::made)
      .def_ro("accepted", &Batcher::Drafts::accepted);
  nb::class_<Batcher>(module, "Batcher")
      .def(
          "__init__",
          [](Batcher* self, const Model& model, std::optional<std::int64_t> cache_tokens,
             int sequences, bool caches_prefixes, std::optional<int> snapshots, bool has_log_probs,
             int speculate) {
            new (self) Batcher(model, {cache_tokens, sequences, caches_prefixes, snapshots,
                                       has_log_probs, speculate});
          },
          "model"_a, "cache_tokens"_a.none(), "max_sequences"_a, "caches_prefixes"_a = false,
          "snapshots"_a = nb::none(), "has_log_probs"_a = false, "speculate"_a = 0)
      .def_static("for_one",
                  [](const Model& model, const Generation& request, int speculate) {
                    return Batcher::for_one(model, request, Options::from_environment(), speculate);
                  })
      .def("submit", &Batcher::submit)
      .def("cancel", &Batcher::cancel)
      .def("step", step)
      .def("details", details)
      .def("draft", &Batcher::draft)
      .def("allow", [](Batcher& self, Batcher::Id id,
                       const nb::bytes& mask) { self.allow(id, words_of(mask)); })
      .def_prop_ro("cache_usage", &Batcher::cache_usage)
      .def_prop_ro("drafts", &Batcher::drafts)
      .def_prop_ro("preemptions", &Batcher::preemptions)
      .def("expert_cache", &Batcher::expert_cache)
      .def("profile", profile)
      .def_prop_ro("max_length", &Batcher::max_length)
      .def_prop_ro("cache_bytes", &Batcher::cache_bytes)
      .def_prop_ro("scratch_bytes", &Batcher::scratch_bytes)
      .def_prop_ro("waiting", &Batcher::waiting)
      .def_prop_ro("running", &Batcher::running);
}

}  // namespace switchglu::python
