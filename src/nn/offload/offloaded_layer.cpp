#include "nn/offload/offloaded_layer.h"

#include <algorithm>
#include <array>

#include "core/refuse.h"

namespace switchglu::nn {

namespace {

int slots_for(const StoredGlu& stored, const LoadOptions& options) {
  const int wanted = options.cached_experts.value_or(0);
  if (wanted < 0 || wanted > stored.experts())
    refuse("cached_experts is {}: expected 0 to {}", wanted, stored.experts());
  if (options.allocate)
    refuse("cached_experts is given, but neither a PyTorch module nor an allocator takes it");
  return std::min(wanted, static_cast<int>(stored.spec(0).experts()));
}

}  // namespace

OffloadedLayer::OffloadedLayer(const StoredGlu& stored, const LoadOptions& options)
    : slots_(slots_for(stored, options)),
      host_(stored, options.device),
      cache_(std::array<const HostExperts*, 1>{&host_}, {&slots_, 1}, false,
             Options::from_environment()) {
  cache_.channel().listen(true);
}

ExpertCacheUsage OffloadedLayer::usage() {
  const ExpertCacheUsage usage = cache_.usage();
  cache_.channel().check();
  return usage;
}

std::string OffloadedLayer::explain(const CallShape& shape, bool batch_invariant) const {
  const bool is_split =
      !batch_invariant && shape.tokens > 0 &&
      cache_.path_for(host_, shape.tokens, static_cast<int>(shape.top_k)) == MissPath::kSplit;
  return fmt::format("; the cache holds {} of the experts, and the others are fetched{}", slots_,
                     is_split ? " or run on the CPU" : "");
}

void OffloadedLayer::forward(const ExpertCall& call, std::int64_t tokens, const CallPlan& plan,
                             const OpContext& context) {
  cache_.channel().check();
  if (tokens == 0) return;
  cache_.channel().listen(true);
  if (cache_.forward(host_, call, tokens, plan, context))
    cache_.add_host_results(call, static_cast<int>(tokens), context);
}

}  // namespace switchglu::nn
