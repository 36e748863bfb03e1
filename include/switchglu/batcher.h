#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "switchglu/model.h"

namespace switchglu {

struct BatcherLimits {
  static constexpr int kMostSequences = 1024;

  /// For all sequences together. Unset, as many as they can use, within half of the free memory.
  std::optional<std::int64_t> cache_tokens = {};
  /// That run at once.
  int sequences = 1;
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

  /// Allocates all that it will need, or refuses with the numbers.
  explicit Batcher(const Model& model, const BatcherLimits& limits = {},
                   const Options& options = Options::from_environment());
  /// A batcher to which one generation has been submitted. Its cache has room for all of that, or
  /// else for as many new tokens as fit in memory, which `max_length` then tells.
  static Batcher for_one(const Model& model, Generation generation,
                         const Options& options = Options::from_environment());
  Batcher(Batcher&& other) noexcept;
  Batcher& operator=(Batcher&& other) noexcept;
  ~Batcher();

  /// Refuses what it could never run. Sequences start in the order of their coming.
  Id submit(Generation generation);
  /// It gets no more tokens. An id that has finished is ignored.
  void cancel(Id id);
  /// Runs one forward pass: a token for each running sequence, and a chunk of any prompts.
  std::vector<Output> step();

  [[nodiscard]] int waiting() const;
  [[nodiscard]] int running() const;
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
