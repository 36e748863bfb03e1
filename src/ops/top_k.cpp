#include "ops/top_k.h"

#include <algorithm>

#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/operands.h"

namespace switchglu {

using Scoring = RoutingRule::Scoring;

Scoring RoutingRule::parse_scoring(std::string_view name) {
  for (const Scoring known : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kSqrtSoftplus}) {
    if (name == to_string(known)) return known;
  }
  refuse("scoring is '{}': expected softmax, sigmoid or sqrt_softplus", name);
}

std::string_view to_string(Scoring scoring) {
  switch (scoring) {
    case Scoring::kSoftmax: return "softmax";
    case Scoring::kSigmoid: return "sigmoid";
    case Scoring::kSqrtSoftplus: return "sqrt_softplus";
  }
  return "unknown";
}

void check_rule(const RoutingRule& rule, std::int64_t experts, bool has_bias) {
  if (experts < 1 || experts > kMaxExperts) {
    refuse("there are logits for {} experts: expected between 1 and {}", experts, kMaxExperts);
  }
  if (rule.groups < 1 || experts % rule.groups != 0) {
    refuse("groups is {}: expected a divisor of the {} experts", rule.groups, experts);
  }
  if (rule.top_groups < 1 || rule.top_groups > rule.groups) {
    refuse("top_groups is {}: expected between 1 and the {} groups", rule.top_groups, rule.groups);
  }
  const std::int64_t group_size = experts / rule.groups;
  const std::int64_t eligible = group_size * rule.top_groups;
  if (rule.top_k < 1 || rule.top_k > std::min<std::int64_t>(eligible, kMaxTopK)) {
    refuse("top_k is {}: expected between 1 and {}, and at most the {} experts to choose from",
           rule.top_k, kMaxTopK, eligible);
  }
  if (!std::isfinite(rule.scale)) refuse("scale is {}: expected a finite number", rule.scale);
  if (rule.scoring == Scoring::kSoftmax) {
    if (has_bias) refuse("a selection bias needs sigmoid or sqrt_softplus scoring, not softmax");
  } else if (rule.top_groups < rule.groups && group_size < 2) {
    refuse("groups is {}: {} scoring ranks a group by its best two experts, and these have one",
           rule.groups, to_string(rule.scoring));
  }
}

TopKOutput check_routes(const Routes& routes, int top_k, std::string_view name,
                        const TensorView& input) {
  const auto check = [&](std::string_view part, const MutableTensorView& result, DType dtype) {
    if (result.dtype != dtype) {
      refuse("{} is {}: expected {}", part, to_string(result.dtype), to_string(dtype));
    }
    const Operands operands{part, result, name, input.device};
    operands.check_input(name, input);
    operands.check_result(with_last(without_last(input.shape), top_k));
    return operands;
  };
  check("indices", routes.indices, DType::kInt32);
  check("scores", routes.scores, DType::kFloat32).check_input("indices", as_input(routes.indices));
  return {static_cast<std::int32_t*>(routes.indices.data), static_cast<float*>(routes.scores.data),
          top_k};
}

void route(const TensorView& logits, const RoutingRule& rule, const std::optional<TensorView>& bias,
           const Routes& routes, void* stream) {
  check_float("logits", logits.dtype);
  if (logits.shape.rank() == 0) refuse("logits has shape []: expected [..., experts]");
  const std::int64_t experts = logits.shape[-1];
  check_rule(rule, experts, bias.has_value());
  const TopKOutput output = check_routes(routes, rule.top_k, "logits", logits);
  if (bias) {
    check_float("bias", bias->dtype);
    for (const MutableTensorView& result : {routes.indices, routes.scores}) {
      Operands{"a result", result, "logits", logits.device}.check_input("bias", *bias, {experts});
    }
  }
  const Backend& backend = backend_for(logits.device);
  if (logits.shape.elements() == 0) return;
  backend.run(TopK{.rule = rule,
                   .tokens = logits.shape.elements() / experts,
                   .experts = static_cast<int>(experts),
                   .logits = logits.data,
                   .dtype = logits.dtype,
                   .stride = static_cast<int>(experts),
                   .bias = bias ? bias->data : nullptr,
                   .bias_type = bias ? bias->dtype : DType::kFloat32,
                   .routed = output},
              {stream});
}

}  // namespace switchglu
