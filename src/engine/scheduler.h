#pragma once

// Continuous batching over a paged KV cache, with chunked prefill, prefix caching, speculative
// decoding, and preemption by recomputation.

#include <list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/drafter.h"
#include "engine/prefix_cache.h"
#include "engine/runner.h"

namespace switchglu::engine {

/// What a sequence's next step may verify.
struct Draft {
  std::vector<int> tokens = {};
  std::vector<std::uint32_t> masks = {};  ///< for the token after each, unless there are none

  // The rest lasts for that step, during which the sequence's ids end with the tokens.
  std::vector<SamplingState> sampling = {};  ///< after each
  int backup = Allocation::kNoSlot;          ///< of the recurrent state

  [[nodiscard]] int in_step() const { return static_cast<int>(sampling.size()); }
};

struct Sequence {
  Batcher::Id id = 0;
  std::vector<int> ids;  ///< the prompt, and the new tokens so far
  int prompt_length = 0;
  int max_length = 0;
  SamplingState sampling;
  std::span<const int> eos_ids;
  std::optional<std::string> salt;
  int top = LogProbs::kUnwanted;
  /// The prompt's next position to be scored. It is the last one if there is nothing to score.
  int unscored = 0;

  bool is_cancelled = false;
  int times_passed = 0;  ///< by later ones, while it waited for pages
  int cached = 0;        ///< of the ids
  Allocation allocation = {};
  std::set<int> snapshots = {};   ///< the lengths at which it is to leave one
  Batcher::Details details = {};  ///< for its next token
  Drafter drafter = {};
  Draft draft = {};

  [[nodiscard]] int length() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] int remaining() const { return length() - cached; }
  [[nodiscard]] int lacking_pages() const { return allocation.lacking_pages(length()); }
  [[nodiscard]] bool is_scoring() const { return unscored < prompt_length - 1; }
  [[nodiscard]] Prefix first(int count) const { return {std::span(ids).first(count), salt}; }
  /// Returns the tokens whose logits are not needed, and which the cache may therefore give.
  [[nodiscard]] Prefix reusable() const { return first(is_scoring() ? unscored : length() - 1); }
};

/// Decides which sequences run in each step. It has no lock.
class Scheduler {
 public:
  Scheduler(const ModelRunner& runner, const Capacity& capacity, const ModelSpec& model);
  // The prefix cache refers to the allocator.
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() = default;

  Batcher::Id submit(Sequence sequence);
  /// A running sequence is only marked, since a step may be reading it.
  void cancel(Batcher::Id id);
  /// Returns null if it has finished.
  Sequence* find(Batcher::Id id);

  /// Returns the next step's chunks, of which those that decode lead.
  std::vector<Chunk> schedule();
  /// Returns what has to be copied ahead of that step.
  std::vector<CacheCopy> take_copies() { return allocator_.take_copies(); }
  /// Appends the tokens that were sampled for those chunks, and retires what has finished.
  std::vector<Batcher::Output> advance(std::span<const Chunk> chunks,
                                       const ModelRunner::Results& results,
                                       std::vector<Batcher::Details>& details);
  /// Forgets all that the cache holds, which a failed step leaves unknown.
  void restart();

  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const;
  [[nodiscard]] double cache_usage() const;
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }

 private:
  using Position = std::list<Sequence>::iterator;
  /// What a step still has room for.
  struct Room {
    int tokens, scored, penalty_words, drafts;
  };

  void give_pages();
  void admit();
  void admit_past(Position blocked);
  [[nodiscard]] PrefixCache::Match match(const Sequence& sequence) const;
  bool defer_to_running_prefix(const Sequence& sequence, int matched);
  [[nodiscard]] int pages_held(std::span<const int> further = {}) const;
  void start(Position sequence, const PrefixCache::Match& match);
  void add_chunk(Position sequence, int most, Room& room, std::vector<Chunk>& chunks);
  void add_prompts(std::span<Position> prompts, Room& room, std::vector<Chunk>& chunks);
  void add_draft(Sequence& sequence, Room& room, Chunk& chunk);
  void propose_draft(Sequence& sequence, int decoding) const;
  int settle_draft(Sequence& sequence, std::span<const int> sampled, int decoding);
  void take_back_draft(Sequence& sequence, bool rewinds);
  void leave_cache(Sequence& sequence);

  CacheAllocator allocator_;
  PrefixCache prefixes_;
  std::size_t max_running_;
  Room step_;
  int max_drafts_;
  bool accumulates_state_;
  int group_tokens_;                       ///< of the model's indexer, or 1
  std::list<Sequence> waiting_, running_;  ///< the oldest first
  std::vector<Position> scheduled_;        ///< the owner of each chunk
  Batcher::Id next_id_ = 0;
  std::int64_t preemptions_ = 0;
  bool is_oldest_passed_ = false;  ///< in the last step that had prompts
};

}  // namespace switchglu::engine
