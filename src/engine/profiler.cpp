#include "engine/profiler.h"

#include <algorithm>
#include <set>

namespace switchglu::engine {

namespace {

int event_of(nn::Observer::Stage stage, int layer) { return 3 * layer + static_cast<int>(stage); }

}  // namespace

Profiler::Profiler(const nn::Decoder& decoder, Stream& stream, int max_tokens)
    : decoder_(decoder),
      stream_(stream),
      max_tokens_(max_tokens),
      strides_(decoder.layers().size()),
      ids_(allocate(decoder.device(),
                    sizeof(std::int32_t) * strides_.size() * max_tokens * kMaxTopK)) {}

std::int32_t* Profiler::ids_of(int layer) const {
  return static_cast<std::int32_t*>(ids_.get()) + layer * max_tokens_ * kMaxTopK;
}

void Profiler::begin(Stage stage, int layer) { stream_.record_event(event_of(stage, layer)); }

void Profiler::routed(int layer, const TopKOutput& routing, int tokens) {
  strides_[layer] = routing.stride;
  stream_.copy(ids_of(layer), routing.ids, sizeof(std::int32_t) * tokens * routing.stride);
}

void Profiler::collect(const Step::Size& size, Profile& profile) const {
  Profile::Phase& phase = size.is_decoding() ? profile.decode : profile.prefill;
  const auto seconds = [&](Stage stage, int layer) {
    return stream_.elapsed_seconds(event_of(stage, layer), event_of(stage, layer) + 1);
  };
  const auto layers = static_cast<int>(strides_.size());
  double experts = 0;
  int routers = 0;
  for (int layer = 0; layer < layers; ++layer) {
    phase.attention += seconds(Stage::kMixer, layer);
    phase.router += seconds(Stage::kRouter, layer);
    phase.experts += seconds(Stage::kExperts, layer);
    const std::optional<nn::Moe>& moe = decoder_.layers()[layer].feed_forward.moe();
    if (!moe) continue;
    std::vector<std::int32_t> ids(static_cast<std::size_t>(size.batch.tokens) * strides_[layer]);
    stream_.copy(ids.data(), ids_of(layer), ids.size() * sizeof(std::int32_t));
    stream_.synchronize();
    std::erase_if(ids, [routed = moe->router().experts()](int id) { return id >= routed; });
    experts += static_cast<double>(std::set(ids.begin(), ids.end()).size());
    ++routers;
  }
  phase.head += seconds(Stage::kMixer, layers);
  phase.tokens += size.batch.tokens;
  phase.distinct_experts += (experts / std::max(routers, 1) - phase.distinct_experts) /
                            static_cast<double>(++phase.steps);
}

}  // namespace switchglu::engine
