#include "checkpoint/names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "core/parse.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

/// What gate, up and down are called.
using Spelling = std::array<std::string_view, 3>;
constexpr Spelling kLongNames{"gate_proj", "up_proj", "down_proj"};
constexpr Spelling kShortNames{"w1", "w3", "w2"};
constexpr Spelling kGateUpNames{"gate_up_proj", "gate_up_proj", "down_proj"};

constexpr std::string_view kUnstacked = "experts";
constexpr std::string_view kStacked = "switch_mlp";

/// What the stacks are called, and then the endings of their tensors.
struct FusedSpelling {
  std::string_view gate_up, down, weight;
  std::array<std::string_view, 2> scales;  ///< either of them
  std::string_view global_scale, bias;

  [[nodiscard]] bool has_gate() const { return gate_up != kLongNames[1]; }
};
constexpr std::array kFusedNames{
    FusedSpelling{"gate_up_proj",
                  "down_proj",
                  "",
                  {"_scale_inv", "_weight_scale"},
                  "_weight_scale_2",
                  "_bias"},
    // experts without a gate
    FusedSpelling{
        "up_proj", "down_proj", "", {"_scale_inv", "_weight_scale"}, "_weight_scale_2", "_bias"},
    // gpt-oss on the hub, and as OpenAI's own code has it
    FusedSpelling{"gate_up_proj", "down_proj", "_blocks", {"_scales"}, "_weight_scale_2", "_bias"},
    FusedSpelling{"mlp1", "mlp2", "_weight.blocks", {"_weight.scales"}, "_weight_scale_2", "_bias"},
    // Granite
    FusedSpelling{"input_linear",
                  "output_linear",
                  ".weight",
                  {".weight_scale_inv", ".weight_scale"},
                  ".weight_scale_2",
                  ".bias"}};

/// The other parts of a block, in the families whose projections lie directly in it.
constexpr std::array kNeighbours{
    "gate",         "router",        "router_bias",    "norm",
    "share_expert", "shared_expert", "shared_experts", "shared_expert_gate"};

struct Parts {
  std::string_view parent, last;
};

Parts split_name(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

/// Returns what holds the projection that `tensor` is part of, if it is part of one.
std::optional<std::string_view> projection_owner(std::string_view tensor) {
  for (const FusedSpelling& spelling : kFusedNames) {
    if (!tensor.ends_with(spelling.weight)) continue;
    const auto [owner, last] = split_name(tensor.substr(0, tensor.size() - spelling.weight.size()));
    // Elsewhere a plain `up_proj` may be that of some shared experts, which have a gate.
    if (last == spelling.gate_up && (spelling.has_gate() || split_name(owner).last == kUnstacked))
      return owner;
  }
  const auto [owner, projection] = split_name(split_name(tensor).parent);
  const bool is_projection =
      std::ranges::count(kLongNames, projection) + std::ranges::count(kShortNames, projection) > 0;
  return is_projection ? std::optional(owner) : std::nullopt;
}

/// Returns how the projections directly under `owner` are spelled, if there are any.
std::optional<Spelling> spelling_under(const Catalog& catalog, std::string_view owner) {
  if (!entries_under(catalog, join_name(owner, kGateUpNames[0])).empty()) return kGateUpNames;
  for (const Spelling& spelling : {kLongNames, kShortNames}) {
    for (const std::string_view projection : spelling) {
      if (!entries_under(catalog, join_name(owner, projection)).empty()) return spelling;
    }
  }
  return std::nullopt;
}

/// Refuses a tensor under `owner` for which `is_known` is false, since it may change the function.
template <class IsKnown>
void check_no_stray(const Catalog& catalog, std::string_view owner, const IsKnown& is_known) {
  const std::string_view last = split_name(owner).last;
  const bool may_be_block = last != kUnstacked && !last.starts_with("switch_");
  for (const auto& [tensor, rank] : entries_under(catalog, owner)) {
    const std::string_view rest = tensor.substr(owner.empty() ? 0 : owner.size() + 1);
    const std::string_view child = rest.substr(0, rest.find('.'));
    // Laguna keeps its router's bias beside the experts.
    if (rest == kSelectionBias) continue;
    if (is_known(tensor) || (may_be_block && std::ranges::count(kNeighbours, child) > 0)) continue;
    refuse("{} is not part of the experts' gate, up or down projection", tensor);
  }
}

/// The importers look inside each module.
void check_no_stray(const Catalog& catalog, std::string_view owner, const LayerNames& layer) {
  std::set<std::string_view> modules;
  for (const ProjectionNames& projection : layer) {
    modules.insert(projection.modules.begin(), projection.modules.end());
  }
  check_no_stray(catalog, owner, [&](std::string_view name) {
    while (name.size() > owner.size()) {
      name = split_name(name).parent;
      if (modules.contains(name)) return true;
    }
    return false;
  });
}

std::optional<LayerNames> find_stacked(const Catalog& catalog, std::string_view prefix) {
  const std::optional<Spelling> spelling = spelling_under(catalog, prefix);
  if (!spelling) return std::nullopt;
  LayerNames layer;
  for (std::size_t i = 0; i < layer.size(); ++i) {
    layer[i].modules = {join_name(prefix, (*spelling)[i])};
  }
  check_no_stray(catalog, prefix, layer);
  return layer;
}

std::optional<LayerNames> find_unstacked(const Catalog& catalog, std::string_view prefix) {
  std::set<std::uint64_t> numbers;
  for (const auto& [tensor, rank] : entries_under(catalog, prefix)) {
    const auto [parent, last] = split_name(projection_owner(tensor).value_or(""));
    const auto number = parse_number<std::uint64_t>(last);
    if (number && parent == prefix) numbers.insert(*number);
  }
  if (numbers.empty()) return std::nullopt;

  LayerNames layer;
  const std::string stacked_prefix = join_name(split_name(prefix).parent, kStacked);
  for (std::size_t i = 0; i < layer.size(); ++i) {
    layer[i].is_stacked = false;
    layer[i].alias = join_name(stacked_prefix, kLongNames[i]);
  }
  for (std::size_t number = 0; number < numbers.size(); ++number) {
    const std::string expert = join_name(prefix, std::to_string(number));
    const std::optional<Spelling> spelling = spelling_under(catalog, expert);
    if (!spelling) refuse("{} is missing, though there is an expert {}", expert, *numbers.rbegin());
    for (std::size_t i = 0; i < layer.size(); ++i) {
      layer[i].modules.push_back(join_name(expert, (*spelling)[i]));
    }
  }
  check_no_stray(catalog, prefix, layer);
  return layer;
}

std::vector<std::string> meanings_of(std::string_view prefix) {
  std::vector<std::string> meanings{std::string(prefix), join_name(prefix, kUnstacked),
                                    join_name(prefix, kStacked)};
  if (const auto [parent, last] = split_name(prefix); last == kStacked) {
    meanings.push_back(join_name(parent, kUnstacked));
  }
  return meanings;
}

[[noreturn]] void refuse_prefix(const Catalog& catalog, std::string_view prefix) {
  const std::vector<std::string> known = layer_prefixes(catalog);
  constexpr std::size_t kMaxListed = 8;
  if (known.size() <= kMaxListed) {
    refuse("there are no experts under '{}': expected {}", prefix, fmt::join(known, ", "));
  }
  refuse("there are no experts under '{}': expected one of {} prefixes: {}, ..., {}", prefix,
         known.size(), fmt::join(std::span(known).first(kMaxListed / 2), ", "), known.back());
}

}  // namespace

std::string join_name(std::string_view parent, std::string_view child) {
  return parent.empty() ? std::string(child) : fmt::format("{}.{}", parent, child);
}

bool is_leftover(std::string_view tensor) {
  constexpr std::array kEndings{
      // for activations
      ".input_scale", ".input_scale_ub", ".input_global_scale", ".input_zero_point",
      ".activation_scale", "_proj_input_scale", "_proj_activation_scale", "_proj.output_scale",
      "_proj.output_zero_point",
      // for attention and its KV cache
      ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".q_zero_point",
      ".k_zero_point", ".v_zero_point", "k_proj.k_bias", "v_proj.v_bias",
      // what calibration saw, and what follows from the other tensors or the configuration
      "_quantizer._amax", ".weight_shape", "rotary_emb.inv_freq"};
  const std::string name = fmt::format(".{}", tensor);
  return std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); });
}

Catalog catalog_of(const Weights& weights) {
  Catalog catalog;
  for (const auto& [name, tensor] : weights) {
    catalog.emplace_hint(catalog.end(), name, tensor.shape.rank());
  }
  return catalog;
}

LayerNames find_layer(const Catalog& catalog, std::string_view prefix) {
  for (const std::string& candidate : meanings_of(prefix)) {
    if (auto layer = find_stacked(catalog, candidate)) return std::move(*layer);
    if (auto layer = find_unstacked(catalog, candidate)) return std::move(*layer);
  }
  refuse_prefix(catalog, prefix);
}

LayerNames without_gate(LayerNames layer, const Weights& weights) {
  for (const std::string& module : layer[0].modules) {
    for (const auto& [tensor, view] : entries_under(weights, module)) refuse_gate(tensor);
  }
  layer[0] = layer[1];
  layer[0].is_absent = true;
  return layer;
}

void refuse_gate(std::string_view tensor) {
  refuse("{} belongs to a gate, but experts with the activation relu2 have none", tensor);
}

std::string_view owner_of(const LayerNames& layer) {
  const std::string_view parent = split_name(layer.front().modules.front()).parent;
  return layer.front().is_stacked ? parent : split_name(parent).parent;
}

std::optional<FusedNames> find_fused(const Catalog& catalog, std::string_view prefix) {
  for (const std::string& owner : meanings_of(prefix)) {
    for (const FusedSpelling& spelling : kFusedNames) {
      const auto stack = [&](std::string_view stem) -> FusedNames::Stack {
        const auto name = [&](std::string_view end) { return join_name(owner, stem).append(end); };
        const auto [usual, other] = spelling.scales;
        const bool has_other = !other.empty() && catalog.contains(name(other));
        return {name(spelling.weight), name(has_other ? other : usual), name(spelling.global_scale),
                name(spelling.bias)};
      };
      FusedNames names{stack(spelling.gate_up), stack(spelling.down), owner, spelling.has_gate()};
      if (!catalog.contains(names.gate_up.weight)) continue;
      check_no_stray(catalog, owner, [&, known = names.all()](std::string_view tensor) {
        const bool is_of_a_stack = tensor.starts_with(join_name(owner, spelling.gate_up)) ||
                                   tensor.starts_with(join_name(owner, spelling.down));
        return std::ranges::count(known, tensor) > 0 || (is_of_a_stack && is_leftover(tensor));
      });
      return names;
    }
  }
  return std::nullopt;
}

LayerNames find_expert(const Catalog& catalog, std::string_view prefix) {
  std::optional<LayerNames> expert = find_stacked(catalog, prefix);
  if (!expert) refuse("{} is missing", join_name(prefix, "gate_proj.weight"));
  for (ProjectionNames& projection : *expert) projection.is_stacked = false;
  // Unlike a layer of experts, it shares its prefix with no router or norm.
  for (const char* neighbour : kNeighbours) {
    for (const auto& [tensor, rank] : entries_under(catalog, join_name(prefix, neighbour))) {
      refuse("{} is not part of the gate, up or down projection of {}", tensor, prefix);
    }
  }
  return *expert;
}

std::vector<std::string> layer_prefixes(const Catalog& catalog) {
  // Names that differ only in a number fall into its order when the shorter come first.
  std::set<std::pair<std::size_t, std::string_view>> ordered;
  for (const auto& [tensor, rank] : catalog) {
    const std::optional<std::string_view> owner = projection_owner(tensor);
    if (!owner) continue;
    const auto [parent, last] = split_name(*owner);
    // A dense MLP has the same projections, with rank 2 and outside any list of experts.
    if (rank >= 3) {
      ordered.emplace(owner->size(), *owner);
    } else if (parse_number<std::uint64_t>(last) && split_name(parent).last == kUnstacked) {
      ordered.emplace(parent.size(), parent);
    }
  }
  if (ordered.empty()) {
    refuse(
        "there are no experts under any prefix, as in a dense model: expected tensors such as "
        "PREFIX.gate_proj.weight or PREFIX.gate_up_proj of rank 3, or experts.0.gate_proj.weight");
  }
  std::vector<std::string> prefixes;
  prefixes.reserve(ordered.size());
  for (const auto& [length, prefix] : ordered) prefixes.emplace_back(prefix);
  return prefixes;
}

}  // namespace switchglu
