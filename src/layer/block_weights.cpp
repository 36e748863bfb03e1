#include "layer/block_weights.h"

#include <algorithm>
#include <vector>

#include "formats/rearrange.h"
#include "switchglu/plan.h"

namespace switchglu {
namespace {

/// How many experts the shared one folds into, or 0.
int slices_of(const StoredBlock& block, const StoredGlu& shared) {
  if (block.experts.banks.size() > 1) return 0;
  const auto is_plain = [](const MatrixSpec& spec) {
    return !spec.has_bias && !spec.is_permuted();
  };
  const auto joins = [&](const MatrixSpec& a, const MatrixSpec& b) {
    return a.format == b.format && is_plain(a) && is_plain(b);
  };
  const GluSpec routed = block.experts.spec(0);
  const GluSpec wide = shared.spec(0);
  const std::int64_t slices = wide.width() / routed.width();
  const bool folds = joins(wide.gate, routed.gate) && joins(wide.up, routed.up) &&
                     joins(wide.down, routed.down) && slices * routed.width() == wide.width() &&
                     block.rule.top_k + slices <= kMaxTopK &&
                     routed.experts() + slices <= kMaxExperts;
  return folds ? static_cast<int>(slices) : 0;
}

/// A slice is some rows of gate and up, and the same columns of down.
StoredGlu with_slices(const StoredGlu& experts, const StoredGlu& shared, int count) {
  const StoredBank& wide = shared.banks.front();
  const std::int64_t width = experts.width();
  StoredBank all = experts.banks.front();
  for (std::int64_t first = 0; first < count * width; first += width) {
    all.gate = append_experts(all.gate, take_rows(wide.gate, first, width));
    all.up = append_experts(all.up, take_rows(wide.up, first, width));
    all.down = append_experts(all.down, take_columns(wide.down, first, width));
  }
  return StoredGlu::of(all.gate, all.up, all.down, experts.activation);
}

}  // namespace

BlockWeights BlockWeights::of(const StoredBlock& block) {
  std::vector<StoredProjection> rows{block.router};
  if (block.shared_gate) rows.push_back(*block.shared_gate);
  if (!can_stack(rows) || block.router.spec.is_permuted()) {
    for (StoredProjection& matrix : rows) matrix = in_float32(matrix);
  }
  BlockWeights weights{.router = stack(rows), .experts = block.experts, .apart = {}, .shared = {}};
  if (!block.shared) return weights;

  const bool is_gated = block.shared_gate.has_value();
  if (const int slices = slices_of(block, *block.shared)) {
    weights.shared = {static_cast<int>(block.experts.experts()), slices, is_gated};
    weights.experts = with_slices(block.experts, *block.shared, slices);
  } else {
    weights.shared = {0, 1, is_gated};
    weights.apart = block.shared;
  }
  return weights;
}

StoredBlock BlockWeights::restore(const RoutingRule& rule,
                                  std::vector<float> selection_bias) const {
  const std::int64_t routed = router.spec.rows - (shared.is_gated ? 1 : 0);
  StoredBlock block{.rule = rule,
                    .experts = experts,
                    .router = take_rows(router, 0, routed),
                    .selection_bias = std::move(selection_bias),
                    .shared = apart,
                    .shared_gate = {}};
  if (shared.is_gated) block.shared_gate = take_rows(router, routed, 1);
  if (shared.count == 0 || apart) return block;

  const StoredBank& all = experts.banks.front();
  const auto slices = [&](const StoredProjection& projection) {
    std::vector<StoredProjection> each(shared.count);
    for (int i = 0; i < shared.count; ++i) each[i] = take_experts(projection, routed + i, 1);
    return each;
  };
  block.shared = StoredGlu::of(stack(slices(all.gate)), stack(slices(all.up)),
                               join_columns(slices(all.down)), experts.activation);
  block.experts = StoredGlu::of(take_experts(all.gate, 0, routed), take_experts(all.up, 0, routed),
                                take_experts(all.down, 0, routed), experts.activation);
  return block;
}

}  // namespace switchglu
