#pragma once

#include <cstdint>
#include <memory>

#include "backend/stream.h"
#include "model/network.h"
#include "model/step.h"
#include "switchglu/batcher.h"

namespace switchglu::model {

/// Of a layer, in order. What follows the last layer is the head.
enum class Stage : std::uint8_t { kAttention, kRouter, kExperts };

/// Times a pass's stages and counts its experts, or else does nothing.
class Profiler {
 public:
  Profiler(const Network& network, Stream& stream, int most_tokens, bool is_on);

  // These only enqueue.
  /// At the start of a stage.
  void mark(Stage stage, int layer);
  void mark_end() { mark(Stage::kRouter, network_.architecture.layers()); }
  void keep_routes(int layer, const Slots& slots, int tokens);

  /// Adds the pass that the stream has finished.
  void collect(const StepSize& size);
  [[nodiscard]] const Profile& profile() const { return profile_; }

 private:
  [[nodiscard]] std::int32_t* routes_of(int layer) const;
  [[nodiscard]] double distinct_experts(int tokens) const;

  const Network& network_;
  Stream& stream_;
  std::int64_t most_tokens_;
  std::shared_ptr<void> routes_;  ///< on the device; null if it is off
  Profile profile_;
};

}  // namespace switchglu::model
