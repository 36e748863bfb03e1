#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/loaded_model.h"
#include "engine/profiler.h"
#include "engine/step.h"

namespace switchglu::engine {

/// Runs steps of a model: the forward pass, and then sampling. It owns all that they change, and
/// replays decoding steps as CUDA graphs. Who has which part of the cache is the caller's
/// business.
class ModelRunner {
 public:
  /// Refuses a cache that does not fit. The model must outlive this.
  ModelRunner(const LoadedModel& model, const Capacity& capacity, const Options& options);
  ModelRunner(const ModelRunner&) = delete;
  ModelRunner& operator=(const ModelRunner&) = delete;
  ~ModelRunner() { drain(); }

  /// Returns the bytes of a runner's cache.
  static std::size_t cache_bytes(const LoadedModel& model, const Capacity& capacity);
  /// Returns the bytes of a runner's cache and scratch memory together, without any cached experts.
  static std::size_t total_bytes(const LoadedModel& model, const Capacity& capacity,
                                 const Options& options);

  /// These last until the next step.
  struct Results {
    std::span<const int> tokens;                  ///< for each of the chunks' samples
    std::span<const LogProbs::Result> log_probs;  ///< one for each row of logits, or none
  };

  /// The chunks are of different sequences, and together no larger than `largest_step`. After a
  /// failure, nothing is left running.
  Results run(const StepPlan& plan);
  /// Waits for all that has been enqueued, such as a pass ahead of sequences that have ended.
  /// Returns false if that has failed, so that what it wrote to the cache is not to be used.
  bool drain() noexcept;
  /// Runs the MTP head, on the hidden states that the model or the head itself has last left. The
  /// head keeps its keys and values in the same pages as the model.
  Results run_mtp_head(std::span<const Chunk> chunks);
  /// Returns the last step's first rows of logits.
  std::vector<float> logits(int rows);

  [[nodiscard]] const nn::Decoder& decoder() const { return decoder_; }
  /// Returns null unless this runs one.
  [[nodiscard]] const nn::Decoder* mtp_head() const { return mtp_head_; }
  [[nodiscard]] const Options& options() const { return options_; }
  /// Returns nothing unless the experts are in host memory.
  [[nodiscard]] std::optional<ExpertCacheUsage> expert_cache() const {
    return expert_cache_ ? std::optional(expert_cache_->usage(stream_.get())) : std::nullopt;
  }
  [[nodiscard]] bool may_run_ahead() const { return may_run_ahead_; }
  [[nodiscard]] int step_tokens() const { return largest_.batch.tokens; }
  [[nodiscard]] const Step::Size& largest_step() const { return largest_; }
  [[nodiscard]] int max_length() const { return shape_.max_length; }
  [[nodiscard]] const nn::CacheShape& cache_shape() const { return shape_; }
  [[nodiscard]] std::size_t cache_bytes() const { return cache_bytes_; }
  [[nodiscard]] std::size_t scratch_bytes() const { return scratch_.bytes; }
  [[nodiscard]] const Profile& profile() const { return profile_; }

 private:
  struct Scratch {
    /// With a null buffer it only finds the size.
    Scratch(void* buffer, const LoadedModel& model, const Capacity& capacity,
            const Options& options);

    std::vector<Rotary::CosSin*> cos_sin;
    std::vector<Rotary> ropes;
    void* step;
    std::size_t step_bytes = 0;
    float* logits;
    float* unpenalized;       ///< for the log-probabilities of samples
    float* hidden = nullptr;  ///< for an MTP head
    void* workspace;
    std::size_t bytes;
  };

  /// A step that runs ahead has these uploads in flight, each from a pinned buffer of its own.
  enum Upload : std::uint8_t { kOwnStep, kHeadKeys, kPassAhead, kUploadCount };

  /// What two steps must have in common for one CUDA graph to serve both.
  struct GraphKey {
    ShortTiles tiles;
    int decode_tokens = 0, samples = 0;
    bool is_mtp_head = false, is_penalized = false, has_log_probs = false, has_draft_slots = false;
    bool may_chain_cache = false, reads_sampled = false;

    auto operator<=>(const GraphKey&) const = default;
  };

  void make_expert_cache(const LoadedModel& model, double max_share);
  [[nodiscard]] bool may_chain_cache() const { return expert_cache_ && expert_cache_->may_join(); }
  void extend_cos_sin(std::span<const Chunk> chunks);
  void copy(const CacheCopy& copy);
  /// Lays the chunks out in one of the pinned buffers, and enqueues their upload.
  Step upload(const nn::Decoder& decoder, std::span<const Chunk> chunks, Upload buffer = kOwnStep);
  void finish();
  void run_ahead(std::span<const Chunk> chunks);
  [[nodiscard]] Results results_of(const Step& step) const;
  void launch(const nn::Decoder& decoder, const Step& step);
  /// Captures the step's CUDA graph if it is the first of its kind, and replays it.
  void launch_graph(const nn::Decoder& decoder, const Step& step);
  /// Launches a pass without samples, whose ids are those that the device has last sampled.
  void launch_on_sampled(const nn::Decoder& decoder, Step step);
  void enqueue(const nn::Decoder& decoder, const Step& step);
  void enqueue_sampling(const Step& step);

  const nn::Decoder& decoder_;
  const nn::Decoder* mtp_head_;
  Options options_;
  bool splits_short_tiles_;
  bool may_run_ahead_;
  Step::Size largest_;
  nn::CacheShape shape_;
  std::size_t cache_bytes_;
  Scratch scratch_;
  std::vector<std::shared_ptr<void>> taken_;  ///< of the model's budget
  std::shared_ptr<void> scratch_memory_, cache_;
  void* mtp_cache_ = nullptr;  ///< The MTP head's cache is the last part of `cache_`.
  std::vector<nn::StateArray> state_arrays_;
  std::unique_ptr<Stream> stream_;
  std::shared_ptr<void> host_step_, sampled_, log_probs_;  ///< pinned
  std::unique_ptr<nn::ExpertCache> expert_cache_;
  std::unique_ptr<Event> has_sampled_;
  std::optional<Profiler> profiler_;
  Profile profile_;
  int cos_sin_positions_ = 0;  ///< that the tables hold so far
  std::map<GraphKey, Stream::Work> graphs_;
};

/// Refuses an empty prompt, an id that is not in the vocabulary, and more than `max_tokens` of
/// them.
void check_prompt(std::span<const int> prompt, int vocabulary, int max_tokens);

}  // namespace switchglu::engine
