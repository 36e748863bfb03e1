#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/cache.h"
#include "engine/sampler.h"
#include "nn/decoder/decoder.h"
#include "switchglu/batcher.h"

namespace switchglu::engine {

/// The next tokens of one sequence.
struct Chunk {
  std::span<const int> ids;                ///< of the whole sequence, up to the last of them
  int position = 0;                        ///< of the first; the cache has all before it
  const Allocation* allocation = nullptr;  ///< with room for them
  std::optional<SamplingParams> sampling;  ///< of the token after them, if that is wanted
  Penalty penalty = {};                    ///< of that token
  int scored = 0;  ///< without sampling, how many of the last tokens' logits are wanted

  [[nodiscard]] int count() const { return static_cast<int>(ids.size()) - position; }
};

/// A step's arrays, over a buffer on the host or the device. The lengths of the page tables and of
/// the penalties move no array, so that one CUDA graph serves all steps that decode as many
/// sequences.
struct Step {
  struct Size {
    nn::Batch batch;    ///< only its counts
    int samples = 0;    ///< all the rows of logits, or none
    int pages = 0;      ///< in the tables of both pools
    int penalized = 0;  ///< tokens, of all the sequences together

    static Size of(std::span<const Chunk> chunks);
    [[nodiscard]] bool is_decoding() const {
      return batch.decode_tokens == batch.tokens && samples == batch.tokens;
    }
  };

  Step(void* buffer, const Size& size, const nn::Decoder& decoder);
  /// Fills a buffer on the host.
  void fill(std::span<const Chunk> chunks, const nn::Decoder& decoder) const;

  Size size;
  nn::Batch batch;  ///< whose page tables are followed by the penalized tokens
  SamplingParams* sampling;
  Penalties::Row* penalties;  ///< one for each row of logits, if any token is penalized
  std::size_t bytes;
};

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

/// Runs steps of a model: the forward pass, and then sampling. It owns all that they change, and
/// replays decoding steps as CUDA graphs. Who has which part of the cache is the caller's
/// business.
class ModelRunner {
 public:
  /// Refuses a cache that does not fit. The decoder must outlive this. A step has at most `scored`
  /// rows of logits, or one for each sequence.
  ModelRunner(const nn::Decoder& decoder, const GenerationConfig& defaults, int pages,
              int sequences, const Options& options, int scored = 0);

  /// Returns the shape of a runner's cache.
  static nn::CacheShape cache_shape(const nn::Decoder& decoder, int pages, int sequences);
  /// Returns the bytes of a runner's cache and scratch memory together.
  static std::size_t total_bytes(const nn::Decoder& decoder, const GenerationConfig& defaults,
                                 int pages, int sequences, const Options& options);

  /// Returns a token for each chunk that samples one. The chunks are of different sequences, with
  /// at most `step_tokens` together.
  std::span<const int> run(std::span<const Chunk> chunks);
  /// Returns the last step's first rows of logits.
  std::vector<float> logits(int rows);

  [[nodiscard]] int step_tokens() const { return largest_.batch.tokens; }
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
    void* workspace;
    std::size_t bytes;
  };

  void extend_cos_sin(std::span<const Chunk> chunks);
  void enqueue(const Step& step);

  const nn::Decoder& decoder_;
  Options options_;
  Step::Size largest_;
  nn::CacheShape shape_;
  Scratch scratch_;
  std::shared_ptr<void> scratch_memory_, cache_;
  std::unique_ptr<Stream> stream_;
  std::shared_ptr<void> host_step_, sampled_;  ///< pinned
  std::optional<Profiler> profiler_;
  Profile profile_;
  int cos_sin_positions_ = 0;  ///< that the tables hold so far
  /// The graphs of decoding steps, by the number of sequences and whether any is penalized.
  std::map<std::pair<int, bool>, Stream::Work> graphs_;
};

/// Refuses an empty prompt, an id that is not in the vocabulary, and more than `max_tokens` of
/// them.
void check_prompt(std::span<const int> prompt, int vocabulary, int max_tokens);

}  // namespace switchglu::engine
