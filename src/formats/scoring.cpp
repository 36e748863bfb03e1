#include "formats/scoring.h"

#include <algorithm>

#include "core/refuse.h"
#include "switchglu/plan.h"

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

}  // namespace switchglu
