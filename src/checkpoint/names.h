#pragma once

// Where checkpoints keep their experts. Only names and ranks are needed here, so a caller can find
// a layer before fetching or converting any tensor.

#include <array>
#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "switchglu/load_options.h"

namespace switchglu {

/// Every tensor's rank, under a name that somebody else owns.
using Catalog = std::map<std::string_view, int>;

Catalog catalog_of(const Weights& weights);

/// A module is what tensors' names share before ".weight" or ".scales".
struct ProjectionNames {
  std::vector<std::string> modules;  ///< one that stacks all experts, or one for each
  bool is_stacked = true;
  std::string alias = {};  ///< what mlx-lm, and so a configuration, calls the stacked module
  bool is_absent =
      false;  ///< for the gate of experts that have none, which then names up's modules
};

/// It lies in a router's module, but is no part of its matrix.
inline constexpr std::string_view kSelectionBias = "e_score_correction_bias";

/// Returns whether a tensor is one that quantizers leave beside the weights, and that nothing here
/// needs. Most are scales for quantizing activations, keys or values, which here stay as they are.
bool is_leftover(std::string_view tensor);

/// Gate, up and down. A module that holds both gate and up is named for each.
using LayerNames = std::array<ProjectionNames, 3>;

/// Refuses an unknown prefix, listing those that there are, a gap in the experts' numbers, and a
/// tensor among the experts that belongs to none of their projections.
LayerNames find_layer(const Catalog& catalog, std::string_view prefix);

/// Returns the names of experts that have no gate. Refuses a tensor of a gate among `weights`.
LayerNames without_gate(LayerNames layer, const Weights& weights);
[[noreturn]] void refuse_gate(std::string_view tensor);

/// The module that holds a layer's experts.
std::string_view owner_of(const LayerNames& layer);

/// The tensors of a layer that has gate and up in one tensor. It need have only the weights.
/// transformers holds experts without a gate in the same way, with only up in that tensor.
struct FusedNames {
  struct Stack {
    std::string weight, scales, global_scale, bias;
  };
  Stack gate_up, down;
  std::string owner;  ///< the module that holds them
  bool has_gate = true;

  [[nodiscard]] std::array<std::string, 8> all() const {
    return {gate_up.weight, gate_up.scales, gate_up.global_scale, gate_up.bias,
            down.weight,    down.scales,    down.global_scale,    down.bias};
  }
};

/// Nothing unless the layer `prefix` is such a one. Refuses any other tensor among the experts.
std::optional<FusedNames> find_fused(const Catalog& catalog, std::string_view prefix);

/// The one expert `prefix`, whose matrices are not stacked.
LayerNames find_expert(const Catalog& catalog, std::string_view prefix);

/// Returns the prefix of every layer of experts, with layer 2 before layer 10. Refuses to find
/// none.
std::vector<std::string> layer_prefixes(const Catalog& catalog);

/// "parent.child", or "child" at the top.
std::string join_name(std::string_view parent, std::string_view child);

/// The entries of a map whose names lie under `parent`.
template <class Map>
auto entries_under(const Map& map, std::string_view parent) {
  if (parent.empty()) return std::ranges::subrange(map.begin(), map.end());
  static_assert('.' + 1 == '/');
  return std::ranges::subrange(map.lower_bound(std::string(parent) + '.'),
                               map.lower_bound(std::string(parent) + '/'));
}

}  // namespace switchglu
