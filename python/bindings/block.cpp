#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "formats/scoring.h"
#include "layer/operands.h"
#include "loaded.h"
#include "switchglu/moe_block.h"

namespace switchglu::python {
namespace {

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
  unlocked([&] { fill(Routes{indices.view, scores.view}); });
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
  return make_routes(arrays, input, top_k,
                     [&](const Routes& routes) { route(input, rule, offsets, routes, stream); });
}

MoeBlock load(const nb::bytes& path, std::string_view prefix, const std::optional<RuleFields>& rule,
              const LoadOptions& options) {
  const std::filesystem::path file = to_path(path);
  const auto given = rule ? std::optional(to_rule(*rule)) : std::nullopt;
  const nb::gil_scoped_release released;
  return MoeBlock::load(file, prefix, options, given);
}

MoeBlock from_weights(const NamedArrays& named, std::string_view prefix, const RuleFields& rule,
                      const LoadOptions& options) {
  Arrays arrays;
  const Weights weights = view_all(arrays, named);
  const nb::gil_scoped_release released;
  return MoeBlock::from_weights(weights, prefix, to_rule(rule), options);
}

Context context_for(const MoeBlock& block, Arrays& arrays, const TensorView& x,
                    const Options& options) {
  const std::int64_t tokens = without_last(x.shape).elements();
  return arrays.context(block.plan(tokens, x.dtype, options).workspace_bytes);
}

nb::object run(const MoeBlock& block, Arrays& arrays, const TensorView& x) {
  const Options options = Options::from_environment();
  const Context context = context_for(block, arrays, x, options);
  const Arrays::Result y = arrays.result(x.shape, x.dtype);
  unlocked([&] { block.forward(x, y.view, context, options); });
  return y.array;
}

nb::object run_router(const MoeBlock& block, Arrays& arrays, const TensorView& x) {
  const Options options = Options::from_environment();
  const Context context = context_for(block, arrays, x, options);
  return make_routes(arrays, x, block.rule().top_k,
                     [&](const Routes& routes) { block.route(x, routes, context, options); });
}

template <auto kRun>
nb::object as_method(const MoeBlock& block, nb::handle x) {
  refuse_if_watched(x);
  Arrays arrays;
  return kRun(block, arrays, arrays.view("x", x));
}

template <auto kRun>
nb::object as_operator(nb::handle x, nb::handle packed, std::string_view layout) {
  Arrays arrays;
  const TensorView input = arrays.view("x", x);
  return kRun(Layouts<MoeBlock>::over(arrays, packed, layout), arrays, input);
}

}  // namespace

void bind_block(nb::module_& module) {
  define(module, "route", route_logits);
  define(module, "moe_block", as_operator<run>);
  define(module, "moe_block_route", as_operator<run_router>);

  module.def("top_k_of",
             [](std::string_view layout) { return Layouts<MoeBlock>::model(layout).rule().top_k; });

  auto type = bind_loaded<MoeBlock>(module, "Block");
  define(type, "forward", as_method<run>);
  define(type, "route", as_method<run_router>);
  type.def_static("load", load, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_static("from_weights", from_weights)
      .def("plan",
           [](const MoeBlock& block, std::int64_t tokens, std::string_view dtype) {
             return to_dict(block.plan(tokens, parse_dtype("dtype", dtype)));
           })
      .def_prop_ro("rule", rule_of);
}

}  // namespace switchglu::python
