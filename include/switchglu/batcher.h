#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "switchglu/model.h"

namespace switchglu {

struct BatcherLimits {
  static constexpr int kMostSequences = 1024;
  static constexpr int kMaxDrafts = 15;

  /// For all sequences together. Unset, as many as they can use, within half of the free memory,
  /// or a quarter where experts need the rest as their cache.
  std::optional<std::int64_t> cache_tokens = {};
  /// That run at once.
  int sequences = 1;
  /// Keeps what sequences leave in the cache, for later prompts that start alike.
  bool caches_prefixes = false;
  /// How many of those prefixes keep a recurrent state or a sliding window. Unset, two for each
  /// sequence and six more, within an eighth of the free memory.
  std::optional<int> snapshots = {};
  /// Makes room for `Generation::log_probs`.
  bool has_log_probs = false;
  /// The most tokens that a step drafts for a sequence, which may then get as many more.
  int speculate = 0;
};

/// Where the time went, under SWITCHGLU_PROFILE.
struct Profile {
  struct Phase {
    std::int64_t steps = 0;
    std::int64_t tokens = 0;
    double attention = 0, router = 0, experts = 0, head = 0;  ///< seconds
    double distinct_experts = 0;  ///< that a layer's router chose in a step, on average
  };

  Phase prefill;
  Phase decode;  ///< the steps in which every sequence had one new token
};

/// Generates for many sequences at once, which join and leave between steps. They share one
/// paged KV cache. When that is full, the youngest is preempted, and is computed again later.
///
/// One thread at a time calls `step`. Any thread may call the rest, which do not wait for it.
class Batcher {
 public:
  using Id = std::int64_t;
  enum class Finish : std::uint8_t {
    kNotYet,
    kStop,  ///< the token is an end token
    kLength,
    kError,  ///< the logits were not finite, and there is no token
  };
  struct Output {
    Id id;
    int token;
    Finish finish;
  };
  /// The model's own, before any penalty, mask or temperature.
  struct LogProb {
    float value;
    std::vector<std::pair<int, float>> top;  ///< the likeliest tokens first
  };
  /// What comes with a sequence's outputs of one step, where there is more to say.
  struct Details {
    Id id;
    /// With the first token: how many of the prompt's came from the cache, in whole pages.
    int cached_tokens = 0;
    /// One for each new token. Any of the prompt come ahead of the first's.
    std::vector<LogProb> log_probs = {};
  };

  /// The tokens of speculative decoding so far.
  struct Drafts {
    bool by_mtp_head = false;  ///< or else by prompt lookup
    std::int64_t made = 0;
    std::int64_t accepted = 0;
  };

  /// Allocates all that it will need, or refuses with the numbers.
  explicit Batcher(const Model& model, const BatcherLimits& limits = {},
                   const Options& options = Options::from_environment());
  /// A batcher to which one generation has been submitted. Its cache has room for all of that, or
  /// else for as many new tokens as fit in memory, which `max_length` then tells.
  static Batcher for_one(const Model& model, Generation generation,
                         const Options& options = Options::from_environment(), int speculate = 0);
  Batcher(Batcher&& other) noexcept;
  Batcher& operator=(Batcher&& other) noexcept;
  ~Batcher();

  /// Refuses what it could never run. Sequences start in the order of their coming, but a
  /// short prompt passes a long one.
  Id submit(Generation generation);
  /// It gets no more tokens. An id that has finished is ignored.
  void cancel(Id id);
  /// Runs one forward pass: a token for each running sequence, and a chunk of any prompts.
  std::vector<Output> step();
  // These three are for the thread that steps.
  /// Returns those of the last step.
  [[nodiscard]] const std::vector<Details>& details() const;
  /// Restricts a sequence's next token to those whose bits are set: token t has bit t % 32 of word
  /// t / 32. An id that has finished is ignored.
  ///
  /// Further masks may follow, for the token after each of its `draft`, which ends where they do.
  void allow(Id id, std::span<const std::uint32_t> tokens);
  /// Returns the tokens that a sequence's next step is to verify.
  [[nodiscard]] std::vector<int> draft(Id id) const;

  /// Returns nothing unless the model's experts are in host memory. It is for the thread that
  /// steps.
  [[nodiscard]] std::optional<ExpertCacheUsage> expert_cache() const;

  [[nodiscard]] int waiting() const;
  [[nodiscard]] int running() const;
  /// Returns the share of the cache's pages that running sequences hold.
  [[nodiscard]] double cache_usage() const;
  /// Returns how often a sequence has been preempted.
  [[nodiscard]] std::int64_t preemptions() const;
  [[nodiscard]] Drafts drafts() const;
  /// Returns the most tokens that a prompt and its new tokens may have together.
  [[nodiscard]] int max_length() const;
  [[nodiscard]] std::size_t cache_bytes() const;
  /// Returns the size of all its other memory on the device.
  [[nodiscard]] std::size_t scratch_bytes() const;
  [[nodiscard]] Profile profile() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace switchglu
