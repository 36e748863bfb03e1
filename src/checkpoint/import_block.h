#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "formats/stored_layer.h"
#include "switchglu/routing_rule.h"

namespace switchglu {

/// A router, its experts and any shared one. All but the experts are stacks of one matrix.
struct StoredBlock {
  RoutingRule rule;
  StoredGlu experts;
  StoredProjection router;
  std::vector<float> selection_bias;  ///< empty if there is none
  std::optional<StoredGlu> shared;
  std::optional<StoredProjection> shared_gate;  ///< one row
  /// A factor of each expert's routing weight, or empty. Only a whole model's blocks have these,
  /// and then no selection bias.
  std::vector<float> expert_scales = {};
};

/// Finds and validates the block `prefix`. A tensor under it that has no part in a block is
/// refused. The result points into the weights' memory.
StoredBlock import_block(const Weights& weights, std::string_view prefix, const RoutingRule& rule,
                         const LoadOptions& options);
StoredBlock import_block(const Checkpoint& checkpoint, std::string_view name,
                         const std::optional<RoutingRule>& rule, const LoadOptions& options);

}  // namespace switchglu
