#pragma once

#include <optional>
#include <vector>

#include "backend/selection.h"
#include "checkpoint/import_block.h"

namespace switchglu {

/// A block's weights, arranged so that a call takes as few launches as it can.
///
/// The shared expert's gate is one more row of the router. And an expert is the sum of its slices
/// by width, so the shared one is *folded* into the others: its slices become experts that every
/// token goes to. That needs the experts' formats, a multiple of their width, and neither learned
/// biases nor act-order.
struct BlockWeights {
  static BlockWeights of(const StoredBlock& block);
  /// The inverse, but that a router which `of` dequantized stays so.
  [[nodiscard]] StoredBlock restore(const RoutingRule& rule,
                                    std::vector<float> selection_bias) const;

  StoredProjection router;
  StoredGlu experts;
  std::optional<StoredGlu> apart;  ///< a shared expert that is not folded
  SharedExperts shared;
};

}  // namespace switchglu
