// Each family's router, as its model code in transformers has it.

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "checkpoint/config.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

using Scoring = RoutingRule::Scoring;

/// The keys that a family's code reads.
enum Reads : std::uint8_t { kNothing = 0, kNorm = 1, kScale = 2, kGroups = 4, kMethod = 8 };

/// The optional tensors that a family's blocks have.
enum Has : std::uint8_t { kBiases = 1, kSelection = 2, kGatedShared = 4 };

struct Family {
  std::string_view name;
  RoutingRule rule;  ///< where the configuration is silent
  int reads = kNothing;
  int has = 0;
};

constexpr RoutingRule kPlain{.normalize = false};
constexpr RoutingRule kSigmoid{.scoring = Scoring::kSigmoid};
constexpr RoutingRule kGrouped{
    .scoring = Scoring::kSigmoid, .groups = 8, .top_groups = 4, .scale = 2.5F};

constexpr std::array kFamilies{
    Family{"deepseek_v2", kPlain, kScale | kMethod},
    Family{"deepseek_v3", kGrouped, kNorm | kScale | kGroups, kSelection},
    Family{"deepseek_v32", kGrouped, kNorm | kScale | kGroups, kSelection},
    Family{"deepseek_v4", {.scoring = Scoring::kSqrtSoftplus, .scale = 1.5F}, kScale},
    Family{"glm4_moe", kSigmoid, kNorm | kScale | kGroups, kSelection},
    Family{"gpt_oss", {}, kNothing, kBiases},
    Family{"granitemoe", {}},
    Family{"kimi_k2", kGrouped, kNorm | kScale | kGroups, kSelection},
    Family{"mixtral", {}},
    Family{"olmoe", kPlain, kNorm},
    Family{"qwen2_moe", kPlain, kNorm, kGatedShared},
    Family{"qwen3_5_moe", {}, kNothing, kGatedShared},
    Family{"qwen3_moe", kPlain, kNorm},
    Family{"qwen3_next", {}, kNorm, kGatedShared},
    Family{"qwen3_vl_moe", {}},
};

const Family& family_of(const Config& config) {
  const Json type = config.find({"model_type"});
  if (!type) refuse("the checkpoint has no config.json with a model_type: give the routing rule");
  const auto* family = std::ranges::find(kFamilies, config.family(), &Family::name);
  if (family != kFamilies.end()) return *family;
  std::vector<std::string_view> names(kFamilies.size());
  std::ranges::transform(kFamilies, names.begin(), &Family::name);
  type.reject(fmt::format("{}, or a routing rule given by the caller", fmt::join(names, ", ")));
}

bool is_group_limited(const Json& method) {
  const std::string name = method ? method.string() : "greedy";
  if (name != "greedy" && name != "group_limited_greedy") {
    method.reject("greedy or group_limited_greedy");
  }
  return name != "greedy";
}

}  // namespace

Config::RequiredParts Config::required_parts() const {
  const auto* known = std::ranges::find(kFamilies, family(), &Family::name);
  if (known == kFamilies.end()) return {};
  const auto is_set = [&](std::string_view key) { return !find({key}).is_empty(); };
  const bool has_gate =
      (known->has & kGatedShared) != 0 && is_set("shared_expert_intermediate_size");
  return {.biases = (known->has & kBiases) != 0,
          .selection_bias = (known->has & kSelection) != 0,
          .shared_expert = has_gate || is_set("n_shared_experts"),
          .shared_gate = has_gate};
}

RoutingRule Config::routing_rule() const {
  const Family& family = family_of(*this);
  RoutingRule rule = family.rule;
  const std::optional<int> stated_top_k = top_k();
  if (!stated_top_k) refuse("config.json has no num_experts_per_tok: give the routing rule");
  rule.top_k = *stated_top_k;

  // Where a key contradicts the code, other engines differ over which wins.
  if (const Json norm = find({"norm_topk_prob"})) {
    if ((family.reads & kNorm) != 0) rule.normalize = norm.flag(false);
    if (rule.normalize != norm.flag(false)) {
      norm.reject(fmt::format("{} for {}, or a routing rule given by the caller", rule.normalize,
                              family.name));
    }
  }
  if (const Json scoring = find({"scoring_func"})) {
    std::string expected(to_string(rule.scoring));
    std::erase(expected, '_');
    if (scoring.string() != expected) {
      scoring.reject(expected + ", or a routing rule given by the caller");
    }
  }
  if (const Json scale = find({"routed_scaling_factor"}); scale && (family.reads & kScale) != 0) {
    rule.scale = static_cast<float>(scale.number());
  }
  if ((family.reads & kGroups) != 0 ||
      ((family.reads & kMethod) != 0 && is_group_limited(find({"topk_method"})))) {
    if (const Json groups = find({"n_group"})) rule.groups = groups.integer();
    if (const Json best = find({"topk_group"})) rule.top_groups = best.integer();
  }
  return rule;
}

}  // namespace switchglu
