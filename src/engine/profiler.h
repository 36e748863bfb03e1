#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/step.h"
#include "switchglu/batcher.h"

namespace switchglu::engine {

/// Times a pass's stages with events, and counts the experts that it touches.
class Profiler final : public nn::Observer {
 public:
  Profiler(const nn::Decoder& decoder, Stream& stream, int max_tokens);

  void begin(Stage stage, int layer) override;
  void routed(int layer, const TopKOutput& routing, int tokens) override;
  void end() { begin(Stage::kRouter, static_cast<int>(strides_.size())); }
  /// Adds the pass that the stream has finished.
  void collect(const Step::Size& size, Profile& profile) const;

 private:
  [[nodiscard]] std::int32_t* ids_of(int layer) const;

  const nn::Decoder& decoder_;
  Stream& stream_;
  std::int64_t max_tokens_;
  std::vector<int> strides_;   ///< of each layer's ids
  std::shared_ptr<void> ids_;  ///< on the device
};

}  // namespace switchglu::engine
