#include "model/profiler.h"

#include <algorithm>
#include <set>
#include <vector>

namespace switchglu::model {
namespace {

int number_of(Stage stage, int layer) { return 3 * layer + static_cast<int>(stage); }

}  // namespace

Profiler::Profiler(const Network& network, Stream& stream, int most_tokens, bool is_on)
    : network_(network), stream_(stream), most_tokens_(most_tokens) {
  if (!is_on) return;
  routes_ = allocate(network.device,
                     sizeof(std::int32_t) * network.layers.size() * most_tokens * kMaxTopK);
}

std::int32_t* Profiler::routes_of(int layer) const {
  return static_cast<std::int32_t*>(routes_.get()) + layer * most_tokens_ * kMaxTopK;
}

void Profiler::mark(Stage stage, int layer) {
  if (routes_) stream_.mark(number_of(stage, layer));
}

void Profiler::keep_routes(int layer, const Slots& slots, int tokens) {
  if (routes_)
    stream_.copy(routes_of(layer), slots.ids, sizeof(std::int32_t) * tokens * slots.pitch);
}

void Profiler::collect(const StepSize& size) {
  if (!routes_) return;
  Profile::Phase& phase = size.is_decoding() ? profile_.decode : profile_.prefill;
  const auto seconds = [&](Stage stage, int layer) {
    return stream_.seconds(number_of(stage, layer), number_of(stage, layer) + 1);
  };
  const int layers = network_.architecture.layers();
  for (int layer = 0; layer < layers; ++layer) {
    phase.attention += seconds(Stage::kAttention, layer);
    phase.router += seconds(Stage::kRouter, layer);
    phase.experts += seconds(Stage::kExperts, layer);
  }
  phase.head += seconds(Stage::kAttention, layers);
  phase.tokens += size.tokens;
  phase.distinct_experts +=
      (distinct_experts(size.tokens) - phase.distinct_experts) / static_cast<double>(++phase.steps);
}

double Profiler::distinct_experts(int tokens) const {
  std::size_t experts = 0;
  int routers = 0;
  for (int layer = 0; layer < network_.architecture.layers(); ++layer) {
    const Block& block = network_.layers[layer].block;
    if (block.routed_experts() == 1) continue;
    std::vector<std::int32_t> ids(static_cast<std::size_t>(tokens) * block.slots());
    stream_.copy(ids.data(), routes_of(layer), ids.size() * sizeof(std::int32_t));
    stream_.wait();
    std::erase_if(ids, [&](int id) { return id >= block.routed_experts(); });
    experts += std::set(ids.begin(), ids.end()).size();
    ++routers;
  }
  return static_cast<double>(experts) / std::max(routers, 1);
}

}  // namespace switchglu::model
