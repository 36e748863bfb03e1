#pragma once

#include <string>

#include "nn/offload/expert_cache.h"

namespace switchglu::nn {

/// A lone layer with `cached_experts`. Its channel always listens, since a CUDA graph may replay a
/// call at any time.
class OffloadedLayer {
 public:
  OffloadedLayer(const StoredGlu& stored, const LoadOptions& options);

  [[nodiscard]] const HostExperts& host() const { return host_; }
  /// It also throws what a call has left, since a CUDA graph's replay cannot.
  [[nodiscard]] ExpertCacheUsage usage();
  /// Returns what a plan's reason has to add.
  [[nodiscard]] std::string explain(const CallShape& shape, bool batch_invariant) const;
  void forward(const ExpertCall& call, std::int64_t tokens, const CallPlan& plan,
               const OpContext& context);

 private:
  int slots_;
  HostExperts host_;
  ExpertCache cache_;
};

}  // namespace switchglu::nn
