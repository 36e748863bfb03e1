#include "layer/block_weights.h"

#include <vector>

#include "formats/rearrange.h"
#include "switchglu/plan.h"

namespace switchglu {
namespace {

/// How many experts the shared one folds into, or 0.
int slices_of(const StoredBlock& block, const StoredGlu& shared) {
  const StoredGlu& experts = block.experts;
  const auto joins = [](const StoredProjection& a, const StoredProjection& b) {
    return a.spec.format == b.spec.format && !a.spec.has_bias && !b.spec.has_bias;
  };
  const std::int64_t width = experts.spec().width();
  const std::int64_t slices = shared.spec().width() / width;
  const bool folds = joins(shared.gate, experts.gate) && joins(shared.up, experts.up) &&
                     joins(shared.down, experts.down) && slices * width == shared.spec().width() &&
                     block.rule.top_k + slices <= kMaxTopK &&
                     experts.spec().experts() + slices <= kMaxExperts;
  return folds ? static_cast<int>(slices) : 0;
}

}  // namespace

BlockWeights::BlockWeights(const StoredBlock& block) : experts(block.experts) {
  std::vector<StoredProjection> rows{block.router};
  if (block.shared_gate) rows.push_back(*block.shared_gate);
  if (!can_stack(rows)) {
    for (StoredProjection& matrix : rows) matrix = in_float32(matrix);
  }
  router = stack(rows);

  if (!block.shared) return;
  shared = {.first = static_cast<int>(experts.spec().experts()),
            .count = slices_of(block, *block.shared),
            .is_gated = block.shared_gate.has_value()};
  if (shared.count > 0) {
    append_slices(experts, *block.shared, shared.count);
  } else {
    apart = block.shared;
    shared.first = 0;
    shared.count = 1;
  }
}

}  // namespace switchglu
