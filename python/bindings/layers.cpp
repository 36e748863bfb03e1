// `SwitchGLU`, `MoeBlock` and the router, as methods and as PyTorch's operators.

#include <fmt/ranges.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "arrays.h"
#include "checkpoint/names.h"
#include "core/refuse.h"
#include "ops/operands.h"
#include "ops/top_k.h"
#include "switchglu/moe_block.h"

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
                  std::optional<std::pair<std::int64_t, std::int64_t>> experts,
                  std::optional<int> act_bits, std::optional<std::string> quantization_config,
                  std::optional<bool> interleaved, std::optional<int> cached_experts) {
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
          experts ? std::optional(ExpertRange{experts->first, experts->second}) : std::nullopt,
      .act_bits = act_bits,
      .quantization_config = std::move(quantization_config),
      .interleaved = interleaved,
      .cached_experts = cached_experts};
}

using NamedArrays = std::map<std::string, nb::handle>;

/// Loading has a stream of its own, so this waits for any work that writes the tensors on a GPU.
Weights view_all(Arrays& arrays, const NamedArrays& named) {
  Weights weights;
  for (const auto& [name, array] : named) weights.emplace(name, arrays.view(name, array));
  for (const auto& [name, tensor] : weights) {
    if (tensor.device == Device::cpu()) continue;
    call_python(nb::module_::import_("torch.cuda").attr("synchronize"), tensor.device.index);
    break;  // The package leaves tensors only on the layer's own GPU.
  }
  return weights;
}

/// Returns each tensor's bytes as a flat NumPy array that owns them, with its type and its shape.
nb::dict to_arrays(const OwnedWeights& weights) {
  using Memory = std::shared_ptr<void>;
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

/// Guards the calls that never go through PyTorch's dispatcher.
void refuse_if_watched(nb::handle x, nb::handle scores = nb::none(), nb::handle out = nb::none()) {
  const PyTorch* pytorch = PyTorch::find();
  if (pytorch == nullptr) return;
  if (pytorch->is_tensor(x) && pytorch->is_tracing()) {
    refuse("PyTorch is tracing or transforming, and cannot see this call: use switchglu.torch");
  }
  for (const auto& [name, value] :
       {std::pair{"x", x}, std::pair{"scores", scores}, std::pair{"out", out}}) {
    if (!pytorch->needs_gradient(value)) continue;
    refuse(
        "{} requires grad, but this has no backward pass: call it under torch.no_grad(), or "
        "detach the tensor",
        name);
  }
}

/// A PyTorch operator takes only tensors and plain values. So it is given the packed weights and
/// their *layout*: the object's descriptor as text. Under that key this registry keeps a model of
/// the object for the rest of the process.
template <class Loaded>
class Layouts {
 public:
  /// `model` must not own its weights. They are never read through it.
  static std::string add(const Loaded& model) {
    const std::string layout =
        fmt::format("{}:{}", SWITCHGLU_VERSION, fmt::join(model.descriptor(), ","));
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

/// Returns the object over a module's `packed` weights, or itself for None.
template <class Loaded>
Loaded over_packed(const Loaded& loaded, Arrays& arrays, nb::handle packed) {
  return packed.is_none() ? loaded : Layouts<Loaded>::relocate(loaded, arrays, packed);
}

template <class Loaded>
void update(const Loaded& loaded, nb::handle packed, const NamedArrays& named,
            std::string_view prefix, const LoadOptions& options) {
  Arrays arrays;
  Loaded target = over_packed(loaded, arrays, packed);
  const Weights weights = view_all(arrays, named);
  unlocked([&] { target.update(weights, prefix, options); });
}

template <class Loaded>
nb::class_<Loaded> bind_loaded(nb::module_& module, const char* name) {
  nb::class_<Loaded> type(module, name);
  type.def("add_layout", Layouts<Loaded>::add)
      .def(
          "unpack",
          [](const Loaded& loaded, nb::handle packed) {
            Arrays arrays;
            const Loaded source = over_packed(loaded, arrays, packed);
            OwnedWeights weights;
            unlocked([&] { weights = source.unpack(); });
            return to_arrays(weights);
          },
          nb::arg().none())
      .def("update", update<Loaded>, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("__reduce__",
           [](const Loaded&) -> nb::str {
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

std::vector<std::string> layer_tensors(const std::map<std::string, int>& ranks,
                                       std::string_view prefix) {
  const Catalog catalog(ranks.begin(), ranks.end());
  std::vector<std::string> names;
  if (const auto fused = find_fused(catalog, prefix)) {
    std::ranges::copy_if(fused->all(), std::back_inserter(names),
                         [&](const std::string& name) { return catalog.contains(name); });
    return names;
  }
  for (const ProjectionNames& projection : find_layer(catalog, prefix)) {
    for (const std::string& module : projection.modules) {
      for (const auto& [name, rank] : entries_under(catalog, module)) names.emplace_back(name);
    }
  }
  return names;
}

SwitchGLU load_layer(const nb::bytes& path, std::string_view prefix, const LoadOptions& options) {
  const std::filesystem::path file = to_path(path);
  const nb::gil_scoped_release released;
  return SwitchGLU::load(file, prefix, options);
}

SwitchGLU layer_from_weights(const NamedArrays& named, std::string_view prefix,
                             const LoadOptions& options) {
  Arrays arrays;
  const Weights weights = view_all(arrays, named);
  const nb::gil_scoped_release released;
  return SwitchGLU::from_weights(weights, prefix, options);
}

std::pair<bool, std::string> supports(std::int64_t num_experts, std::int64_t hidden_size,
                                      std::int64_t intermediate_size, int top_k,
                                      std::string_view dtype, const LoadOptions& options) {
  const auto [ok, reason] = SwitchGLU::supports(
      {num_experts, hidden_size, intermediate_size, top_k}, parse_dtype("dtype", dtype), options);
  return {ok, reason};
}

nb::any run_layer(const SwitchGLU& layer, Arrays& arrays, const TensorView& x, nb::handle indices,
                  nb::handle scores, nb::handle expert_map, nb::handle out) {
  const TensorView ids = arrays.view("indices", indices, Arrays::Role::kIndices);
  const auto factors = arrays.optional_view("scores", scores, Arrays::Role::kScores);
  const auto map = arrays.optional_view("expert_map", expert_map, Arrays::Role::kIndices);
  if (ids.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  const Shape tokens = without_last(ids.shape);
  const auto top_k = static_cast<int>(std::min<std::int64_t>(ids.shape[-1], INT_MAX));
  const Options options = Options::from_environment();
  // The plan refuses this before a result of that size is allocated.
  if (top_k > kMaxTopK) std::ignore = layer.plan(tokens.elements(), top_k, x.dtype, options);
  const Shape shape = with_last(factors ? tokens : ids.shape, layer.hidden_size());
  const Arrays::Result y =
      out.is_none() ? arrays.result(shape, x.dtype) : arrays.output("out", out);
  if (!out.is_none()) {
    // The layer would refuse these too, but it calls the result y.
    const Operands operands{"out", y.view, "the layer", layer.device()};
    check_like("out", y.view.dtype, "x", x.dtype);
    operands.check_result(shape);
    operands.check_input("x", x);
  }
  arrays.run([&](const Context& context) {
    layer.forward(x, ids, factors, y.view, context, options, map);
  });
  return y.array;
}

nb::any forward(const SwitchGLU& layer, nb::handle x, nb::handle indices, nb::handle scores,
                nb::handle expert_map, nb::handle out) {
  refuse_if_watched(x, scores, out);
  Arrays arrays;
  return run_layer(layer, arrays, arrays.view("x", x), indices, scores, expert_map, out);
}

nb::any forward_packed_out(nb::handle x, nb::handle indices, nb::handle scores, nb::handle packed,
                           std::string_view layout, nb::handle expert_map, nb::handle out) {
  Arrays arrays;
  const TensorView input = arrays.view("x", x);
  return run_layer(Layouts<SwitchGLU>::over(arrays, packed, layout), arrays, input, indices, scores,
                   expert_map, out);
}

nb::any forward_packed(nb::handle x, nb::handle indices, nb::handle scores, nb::handle packed,
                       std::string_view layout, nb::handle expert_map) {
  return forward_packed_out(x, indices, scores, packed, layout, expert_map, nb::none());
}

void bind_layer(nb::module_& module) {
  module.def("layer_tensors", layer_tensors);
  define(module, "switch_glu", forward_packed);
  define(module, "switch_glu_out", forward_packed_out);

  auto type = bind_loaded<SwitchGLU>(module, "Layer");
  define(type, "forward", forward);
  type.def_static("load", load_layer)
      .def_static("from_weights", layer_from_weights)
      .def_static("supports", supports)
      .def("plan",
           [](const SwitchGLU& layer, std::int64_t tokens, int top_k, std::string_view dtype) {
             return to_dict(layer.plan(tokens, top_k, parse_dtype("dtype", dtype)));
           })
      .def("expert_cache", &SwitchGLU::expert_cache)
      .def_prop_ro("intermediate_size", &SwitchGLU::intermediate_size);
}

using RuleFields = std::tuple<int, std::string_view, bool, int, int, float>;

RoutingRule to_rule(const RuleFields& fields) {
  const auto& [top_k, scoring, normalize, groups, top_groups, scale] = fields;
  return {top_k, RoutingRule::parse_scoring(scoring), normalize, groups, top_groups, scale};
}

RuleFields rule_of(const MoeBlock& block) {
  const auto [top_k, scoring, normalize, groups, top_groups, scale] = block.rule();
  return {top_k, to_string(scoring), normalize, groups, top_groups, scale};
}

/// Calls `fill(routes)` for the tokens of `input`.
template <class Fill>
nb::tuple make_routes(Arrays& arrays, const TensorView& input, int top_k, const Fill& fill) {
  const Shape shape = with_last(without_last(input.shape), top_k);
  const Arrays::Result indices = arrays.result(shape, DType::kInt32);
  const Arrays::Result scores = arrays.result(shape, DType::kFloat32);
  fill(Routes{indices.view, scores.view});
  return nb::make_tuple(indices.array, scores.array);
}

nb::tuple route_logits(nb::handle logits, nb::handle bias, int top_k, std::string_view scoring,
                       bool normalize, int groups, int top_groups, float scale) {
  const RoutingRule rule = to_rule({top_k, scoring, normalize, groups, top_groups, scale});
  Arrays arrays;
  const TensorView input = arrays.view("logits", logits);
  const auto offsets = arrays.optional_view("bias", bias, Arrays::Role::kScores);
  if (input.shape.rank() > 0) check_rule(rule, input.shape[-1], offsets.has_value());
  void* stream = arrays.stream();
  return make_routes(arrays, input, top_k, [&](const Routes& routes) {
    unlocked([&] { route(input, rule, offsets, routes, stream); });
  });
}

MoeBlock load_block(const nb::bytes& path, std::string_view prefix,
                    const std::optional<RuleFields>& rule, const LoadOptions& options) {
  const std::filesystem::path file = to_path(path);
  const auto given = rule ? std::optional(to_rule(*rule)) : std::nullopt;
  const nb::gil_scoped_release released;
  return MoeBlock::load(file, prefix, options, given);
}

MoeBlock block_from_weights(const NamedArrays& named, std::string_view prefix,
                            const RuleFields& rule, const LoadOptions& options) {
  Arrays arrays;
  const Weights weights = view_all(arrays, named);
  const nb::gil_scoped_release released;
  return MoeBlock::from_weights(weights, prefix, to_rule(rule), options);
}

nb::any run_block(const MoeBlock& block, Arrays& arrays, const TensorView& x) {
  const Options options = Options::from_environment();
  const Arrays::Result y = arrays.result(x.shape, x.dtype);
  arrays.run([&](const Context& context) { block.forward(x, y.view, context, options); });
  return y.array;
}

nb::tuple run_router(const MoeBlock& block, Arrays& arrays, const TensorView& x) {
  const Options options = Options::from_environment();

  return make_routes(arrays, x, block.rule().top_k, [&](const Routes& routes) {
    arrays.run([&](const Context& context) { block.route(x, routes, context, options); });
  });
}

template <auto kRun>
auto as_method(const MoeBlock& block, nb::handle x) {
  refuse_if_watched(x);
  Arrays arrays;
  return kRun(block, arrays, arrays.view("x", x));
}

template <auto kRun>
auto as_operator(nb::handle x, nb::handle packed, std::string_view layout) {
  Arrays arrays;
  const TensorView input = arrays.view("x", x);
  return kRun(Layouts<MoeBlock>::over(arrays, packed, layout), arrays, input);
}

void bind_block(nb::module_& module) {
  define(module, "route", route_logits);
  define(module, "moe_block", as_operator<run_block>);
  define(module, "moe_block_route", as_operator<run_router>);

  module.def("top_k_of",
             [](std::string_view layout) { return Layouts<MoeBlock>::model(layout).rule().top_k; });

  auto type = bind_loaded<MoeBlock>(module, "Block");
  define(type, "forward", as_method<run_block>);
  define(type, "route", as_method<run_router>);
  type.def_static("load", load_block, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_static("from_weights", block_from_weights)
      .def("plan",
           [](const MoeBlock& block, std::int64_t tokens, std::string_view dtype) {
             return to_dict(block.plan(tokens, parse_dtype("dtype", dtype)));
           })
      .def_prop_ro("rule", rule_of);
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def("__init__", init_options, "device"_a, "mode"_a.none(), "group_size"_a.none(),
           "bits"_a.none(), "activation"_a.none(), "swiglu_alpha"_a.none(), "swiglu_limit"_a.none(),
           "batch_invariant"_a, "experts"_a.none(), "act_bits"_a.none(),
           "quantization_config"_a.none(), "interleaved"_a.none(), "cached_experts"_a.none())
      .def_prop_ro("device", [](const LoadOptions& options) { return to_string(options.device); })
      .def("set_allocator", set_allocator);
  nb::class_<ExpertCacheUsage>(module, "ExpertCacheUsage")
      .def_ro("experts", &ExpertCacheUsage::experts)
      .def_ro("slots", &ExpertCacheUsage::slots)
      .def_ro("bytes", &ExpertCacheUsage::bytes)
      .def_ro("hits", &ExpertCacheUsage::hits)
      .def_ro("fetched", &ExpertCacheUsage::fetched)
      .def_ro("on_cpu", &ExpertCacheUsage::on_cpu);
  bind_layer(module);
  bind_block(module);
}

}  // namespace switchglu::python
