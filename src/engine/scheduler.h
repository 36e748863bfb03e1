#pragma once

// Continuous batching over a paged KV cache, with chunked prefill, prefix caching, speculative
// decoding, and preemption by recomputation.

#include <list>
#include <span>
#include <utility>
#include <vector>

#include "engine/mtp_drafts.h"
#include "engine/runner.h"
#include "engine/sequence.h"

namespace switchglu::engine {

/// Decides which sequences run in each step. It has no lock.
class Scheduler {
 public:
  Scheduler(const ModelRunner& runner, const Capacity& capacity);
  // The prefix cache refers to the allocator.
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() = default;

  Batcher::Id submit(Sequence sequence);
  /// A running sequence is only marked, since a step may be reading it.
  void cancel(Batcher::Id id);
  /// Returns null if it has finished.
  Sequence* find(Batcher::Id id);

  /// Returns the next step, in which the chunks that decode lead. It has none if nothing runs.
  StepPlan schedule();
  /// Appends the tokens that were sampled in that step.
  std::vector<Batcher::Output> advance(const StepPlan& plan, const ModelRunner::Results& results,
                                       std::vector<Batcher::Details>& details);
  /// Returns what an MTP head has to do then.
  std::vector<MtpTask> take_mtp_tasks() { return std::exchange(mtp_tasks_, {}); }
  /// Ends the step, and with it the sequences that have finished.
  void retire();
  /// Forgets all that the cache holds, which a failed step leaves unknown.
  void restart();

  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const;
  [[nodiscard]] double cache_usage() const;
  [[nodiscard]] std::int64_t preemptions() const { return preemptions_; }
  [[nodiscard]] const Batcher::Drafts& drafts() const { return drafts_; }

 private:
  using Position = std::list<Sequence>::iterator;
  /// What a step still has room for.
  struct Room {
    int tokens, scored, penalty_words, drafts;
  };

  std::vector<Chunk> choose_chunks();
  std::vector<Chunk> chunks_that_ran_ahead();
  [[nodiscard]] bool can_run_ahead(std::span<const Chunk> chunks) const;
  std::vector<Chunk> chunks_to_run_ahead();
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
  void plan_draft(Sequence& sequence, const Chunk& chunk, int row, const DraftCost& cost);
  [[nodiscard]] int head_draft_length(const Sequence& sequence, int most,
                                      const DraftCost& cost) const;
  int settle_draft(Sequence& sequence, std::span<const int> sampled, const DraftCost& cost);
  void take_back_draft(Sequence& sequence, int accepted);
  void leave_cache(Sequence& sequence);

  const ModelRunner& runner_;
  CacheAllocator allocator_;
  PrefixCache prefixes_;
  std::size_t max_running_;
  Room step_;
  int max_drafts_;
  bool has_recurrent_state_;
  std::list<Sequence> waiting_, running_;  ///< the oldest first
  std::vector<Position> scheduled_;        ///< the owner of each chunk, or the list's end
  std::vector<Batcher::Id> ahead_;         ///< the sequences of the forward pass that runs ahead
  std::vector<MtpTask> mtp_tasks_;
  Batcher::Id next_id_ = 0;
  std::int64_t preemptions_ = 0;
  Batcher::Drafts drafts_ = {.by_mtp_head = runner_.mtp_head() != nullptr};
  bool pauses_for_draft_ = false;  ///< whether only a wanted draft stops this step running ahead
  bool reads_prompts_ = false;     ///< whether the last step left a prompt partly prefilled
  bool is_oldest_passed_ = false;  ///< in the last step that had prompts
};

}  // namespace switchglu::engine
