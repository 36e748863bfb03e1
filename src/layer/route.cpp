#include "layer/route.h"

#include "core/refuse.h"
#include "formats/scoring.h"
#include "layer/backends.h"
#include "layer/operands.h"

namespace switchglu {

Slots slots_of(const Routes& routes, int top_k, std::string_view name, const TensorView& input) {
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
  const Slots slots = slots_of(routes, rule.top_k, "logits", logits);
  if (bias) {
    check_float("bias", bias->dtype);
    for (const MutableTensorView& result : {routes.indices, routes.scores}) {
      Operands{"a result", result, "logits", logits.device}.check_input("bias", *bias, {experts});
    }
  }
  const Backend& backend = backend_for(logits.device);
  if (logits.shape.elements() == 0) return;
  backend.run(Selection{.rule = rule,
                        .tokens = logits.shape.elements() / experts,
                        .experts = static_cast<int>(experts),
                        .logits = logits.data,
                        .dtype = logits.dtype,
                        .pitch = static_cast<int>(experts),
                        .bias = bias ? bias->data : nullptr,
                        .bias_type = bias ? bias->dtype : DType::kFloat32,
                        .routed = slots,
                        .stream = stream});
}

}  // namespace switchglu
