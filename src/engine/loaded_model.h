#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "engine/sampler.h"
#include "nn/decoder/decoder.h"
#include "nn/memory.h"

namespace switchglu::engine {

/// Decides where the weights go, and refuses those that fit in no way.
Placement place_weights(const nn::Loader& loader, const ModelOptions& options);

/// What a checkpoint gives the engine. Any number of threads may use it.
class LoadedModel {
 public:
  /// An MTP head stays in the checkpoint's files until it is first asked for, so that it costs only
  /// those who speculate. A checkpoint without files has its head loaded now.
  LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const ModelOptions& options);

  [[nodiscard]] const GenerationConfig& defaults() const { return defaults_; }
  [[nodiscard]] const nn::Decoder& decoder() const { return decoder_; }
  [[nodiscard]] const nn::MemoryBudget& memory() const { return memory_; }
  [[nodiscard]] bool offloads() const { return !decoder_.host_experts().empty(); }
  /// Returns the largest share of the experts in host memory that a runner may cache.
  [[nodiscard]] double max_cached_share() const { return max_cached_share_; }
  [[nodiscard]] bool has_mtp_head() const { return has_mtp_head_; }
  /// Returns null if there is none.
  [[nodiscard]] const nn::Decoder* mtp_head() const;

 private:
  struct UnreadHead {
    std::shared_ptr<const Checkpoint> checkpoint;
    nn::Loader loader;
  };

  LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const nn::Loader& loader,
              const ModelOptions& options);

  [[nodiscard]] nn::Decoder load_mtp_head(const nn::Loader& loader) const;

  /// They come first, so that a fault in them is found before the weights are loaded.
  GenerationConfig defaults_;
  nn::MemoryBudget memory_;
  double max_cached_share_;
  nn::Decoder decoder_;
  std::shared_ptr<void> weights_taken_;
  bool has_mtp_head_ = false;
  mutable std::mutex mutex_;  ///< guards the next three
  mutable std::optional<UnreadHead> unread_head_;
  mutable std::optional<nn::Decoder> mtp_head_;
  mutable std::shared_ptr<void> mtp_head_taken_;
};

}  // namespace switchglu::engine
