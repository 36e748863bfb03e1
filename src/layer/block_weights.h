#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "backend/selection.h"
#include "checkpoint/import_block.h"

namespace switchglu {

/// A block's weights, arranged so that a call takes as few launches as it can.
///
/// The shared expert's gate is one more row of the router. And an expert is the sum of its slices
/// by width, so the shared one is *folded* into the others: its slices become experts that every
/// token goes to. That needs the experts' formats, a multiple of their width, and no learned
/// biases.
class BlockWeights {
 public:
  explicit BlockWeights(const StoredBlock& block);
  BlockWeights(const BlockWeights&) = delete;
  BlockWeights& operator=(const BlockWeights&) = delete;
  ~BlockWeights() = default;

  StoredProjection router;  ///< padded to `kLogitGranule` rows
  StoredGlu experts;
  std::optional<StoredGlu> apart;  ///< a shared expert that is not folded
  SharedExperts shared;

 private:
  std::byte* zeros(std::int64_t bytes);
  StoredProjection in_float32(const StoredProjection& matrix);
  StoredProjection stack(const std::vector<StoredProjection>& matrices);
  void fold(const StoredGlu& expert);

  std::vector<std::vector<std::byte>> storage_;
};

}  // namespace switchglu
