#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "engine/profiler.h"
#include "engine/step.h"

namespace switchglu::engine {

/// Runs steps of a model: the forward pass, and then sampling. It owns all that they change, and
/// replays decoding steps as CUDA graphs. Who has which part of the cache is the caller's
/// business.
class ModelRunner {
 public:
  /// Refuses a cache that does not fit. The decoder must outlive this.
  ModelRunner(const nn::Decoder& decoder, const GenerationConfig& defaults,
              const Capacity& capacity, const Options& options);

  /// Returns the shape of a runner's cache.
  static nn::CacheShape cache_shape(const nn::Decoder& decoder, const Capacity& capacity);
  /// Returns the bytes of a runner's cache and scratch memory together.
  static std::size_t total_bytes(const nn::Decoder& decoder, const GenerationConfig& defaults,
                                 const Capacity& capacity, const Options& options);

  /// These last until the next step.
  struct Results {
    std::span<const int> tokens;                  ///< for each of the chunks' samples
    std::span<const LogProbs::Result> log_probs;  ///< one for each row of logits, or none
  };

  /// Makes the `copies`, and then runs the chunks. They are of different sequences, and together
  /// no larger than `largest_step`.
  Results run(std::span<const Chunk> chunks, std::span<const CacheCopy> copies = {});
  /// Returns the last step's first rows of logits.
  std::vector<float> logits(int rows);

  [[nodiscard]] int step_tokens() const { return largest_.batch.tokens; }
  [[nodiscard]] const Step::Size& largest_step() const { return largest_; }
  [[nodiscard]] int max_length() const { return shape_.max_length; }
  [[nodiscard]] const nn::CacheShape& cache_shape() const { return shape_; }
  [[nodiscard]] std::size_t cache_bytes() const { return decoder_.cache_bytes(shape_); }
  [[nodiscard]] std::size_t scratch_bytes() const { return scratch_.bytes; }
  [[nodiscard]] const Profile& profile() const { return profile_; }

 private:
  struct Scratch {
    /// With a null buffer it only finds the size.
    Scratch(void* buffer, const nn::Decoder& decoder, const Step::Size& largest,
            const nn::CacheShape& cache, const Options& options);

    std::vector<Rotary::CosSin*> cos_sin;
    std::vector<Rotary> ropes;
    void* step;
    float* logits;
    float* unpenalized;  ///< for the log-probabilities of samples
    void* workspace;
    std::size_t bytes;
  };

  void extend_cos_sin(std::span<const Chunk> chunks);
  void copy(const CacheCopy& copy);
  void enqueue(const Step& step);

  const nn::Decoder& decoder_;
  Options options_;
  Step::Size largest_;
  nn::CacheShape shape_;
  Scratch scratch_;
  std::shared_ptr<void> scratch_memory_, cache_;
  std::vector<nn::StateArray> state_arrays_;
  std::unique_ptr<Stream> stream_;
  std::shared_ptr<void> host_step_, sampled_, log_probs_;  ///< pinned
  std::optional<Profiler> profiler_;
  Profile profile_;
  int cos_sin_positions_ = 0;  ///< that the tables hold so far
  /// The graphs of steps, by their tiles, their decoding tokens, whether any sample is penalized,
  /// and whether any has log-probabilities.
  std::map<std::tuple<ShortTiles, int, bool, bool>, Stream::Work> graphs_;
};

/// Refuses an empty prompt, an id that is not in the vocabulary, and more than `max_tokens` of
/// them.
void check_prompt(std::span<const int> prompt, int vocabulary, int max_tokens);

}  // namespace switchglu::engine
