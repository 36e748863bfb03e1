#include "engine/scheduler.h"

#include <algorithm>
#include <array>
#include <utility>

namespace switchglu::engine {

namespace {

/// It stands in for an id that the device does not read.
constexpr std::array kAnyId{0};

Batcher::Finish finish_of(const Sequence& sequence) {
  using enum Batcher::Finish;
  const int token = sequence.ids.back();
  if (token == Sample::kNoToken) return kError;
  if (std::ranges::count(sequence.eos_ids, token) > 0) return kStop;
  return sequence.length() < sequence.max_length ? kNotYet : kLength;
}

Batcher::LogProb log_prob_of(const LogProbs::Result& result, int top) {
  Batcher::LogProb log_prob{result.log_prob, {}};
  for (int i = 0; i < top; ++i)
    log_prob.top.emplace_back(result.top_tokens[i], result.top_log_probs[i]);
  return log_prob;
}

}  // namespace

Scheduler::Scheduler(const ModelRunner& runner, const Capacity& capacity)
    : runner_(runner),
      allocator_(runner.cache_shape(), runner.decoder().spec().window),
      prefixes_(allocator_, capacity, needs_snapshots(runner.decoder().spec())),
      max_running_(capacity.sequences),
      step_{runner.step_tokens(), capacity.scored_tokens, runner.largest_step().penalty_words,
            runner.largest_step().samples - capacity.sequences},
      max_drafts_(capacity.drafts),
      has_recurrent_state_(has_recurrent_state(runner.decoder().spec())) {}

Batcher::Id Scheduler::submit(Sequence sequence) {
  sequence.id = sequence.details.id = next_id_++;
  return waiting_.emplace_back(std::move(sequence)).id;
}

void Scheduler::cancel(Batcher::Id id) {
  waiting_.remove_if([&](const Sequence& sequence) { return sequence.id == id; });
  for (Sequence& sequence : running_) sequence.is_cancelled |= sequence.id == id;
}

int Scheduler::running() const {
  return static_cast<int>(std::ranges::count(running_, false, &Sequence::is_cancelled));
}

Sequence* Scheduler::find(Batcher::Id id) {
  for (std::list<Sequence>* list : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*list, id, &Sequence::id);
    if (found != list->end()) return &*found;
  }
  return nullptr;
}

double Scheduler::cache_usage() const {
  return static_cast<double>(pages_held()) / allocator_.total_pages();
}

/// Counts the distinct pages of the running sequences and of `further`. Eviction can free all
/// others.
int Scheduler::pages_held(std::span<const int> further) const {
  std::vector<bool> is_held(allocator_.total_pages());
  int count = 0;
  const auto hold = [&](std::span<const int> pages) {
    for (const int page : pages) {
      count += is_held[page] ? 0 : 1;
      is_held[page] = true;
    }
  };
  hold(further);
  for (const Sequence& sequence : running_) {
    if (!sequence.is_cancelled) hold(sequence.allocation.pages);
  }
  return count;
}

void Scheduler::leave_cache(Sequence& sequence) {
  take_back_draft(sequence, 0);
  // An MTP head has no key yet for the token that has run ahead.
  if (std::exchange(sequence.is_ahead, false) && runner_.mtp_head() == nullptr)
    allocator_.end_step(sequence.allocation, ++sequence.cached);
  prefixes_.keep(sequence.first(std::exchange(sequence.cached, 0)),
                 std::exchange(sequence.allocation, {}));
}

void Scheduler::retire() {
  running_.remove_if([&](Sequence& sequence) {
    if (sequence.finish == Batcher::Finish::kNotYet) return false;
    // The pages of a sequence that has failed may not be finite.
    if (sequence.finish == Batcher::Finish::kError) sequence.salt.reset();
    leave_cache(sequence);
    return true;
  });
}

void Scheduler::restart() {
  retire();
  ahead_.clear();
  for (Sequence& sequence : running_) leave_cache(sequence);
  running_.remove_if([](const Sequence& sequence) { return sequence.is_cancelled; });
  waiting_.splice(waiting_.begin(), running_);
  prefixes_.clear();
}

/// Preempts the youngest sequences where the older ones need their pages.
void Scheduler::give_pages() {
  for (auto at = running_.begin(); at != running_.end(); ++at) {
    while (!prefixes_.make_room(at->lacking_pages())) {
      const auto youngest = std::prev(running_.end());
      leave_cache(*youngest);
      waiting_.splice(waiting_.begin(), running_, youngest);
      ++preemptions_;
      if (youngest == at) return;
    }
    allocator_.reserve(at->allocation, at->length());
  }
}

/// Attention can also resume inside a running sequence.
PrefixCache::Match Scheduler::match(const Sequence& sequence) const {
  PrefixCache::Match best = prefixes_.find(sequence.reusable());
  if (!prefixes_.is_on()) return best;
  for (const Sequence& other : running_) {
    const int shared = sequence.reusable().shared_with(other.first(other.cached));
    best.common = std::max(best.common, shared);
    if (!prefixes_.has_snapshots() && shared >= kPageTokens && shared > best.length)
      best = {&other.allocation, shared, best.common};
  }
  return best;
}

/// Returns whether a running prompt is about to give it at least a page more than it has `matched`.
/// That prompt is then asked for a snapshot where the two part.
bool Scheduler::defer_to_running_prefix(const Sequence& sequence, int matched) {
  if (!prefixes_.is_on()) return false;
  return std::ranges::any_of(running_, [&](Sequence& other) {
    if (other.remaining() == 1) return false;
    const int shared = sequence.reusable().shared_with(other.first(other.length()));
    if (shared <= other.cached || shared < matched + kPageTokens) return false;
    if (prefixes_.has_snapshots()) other.snapshots.insert(shared);
    return true;
  });
}

/// Admission leaves a page for each running sequence, or the newcomer would soon be preempted.
void Scheduler::admit() {
  for (auto at = waiting_.begin(); at != waiting_.end() && running_.size() < max_running_;) {
    const PrefixCache::Match found = match(*at);
    if (defer_to_running_prefix(*at, found.length)) {
      ++at;
      continue;
    }
    const int whole = found.length / kPageTokens;
    const auto shared =
        whole > 0 ? std::span(found.source->pages).first(whole) : std::span<const int>();
    const auto needed = at->lacking_pages() - whole + static_cast<int>(running_.size());
    if (needed > allocator_.available_pages() &&
        needed > allocator_.total_pages() - pages_held(shared)) {
      admit_past(at);
      return;
    }
    start(at++, found);
  }
}

/// Lets prompts that fit pass one that does not, but no more of them than a batch holds.
void Scheduler::admit_past(Position blocked) {
  int free = allocator_.total_pages() - pages_held();
  for (auto at = std::next(blocked); at != waiting_.end();) {
    if (running_.size() == max_running_ || std::cmp_equal(blocked->times_passed, max_running_))
      return;
    const auto next = at++;
    if (next->lacking_pages() + std::ssize(running_) > free) continue;
    free -= next->lacking_pages();
    ++blocked->times_passed;
    start(next, match(*next));
  }
}

void Scheduler::start(Position sequence, const PrefixCache::Match& match) {
  sequence->allocation = prefixes_.resume(match);
  sequence->cached = match.length;
  sequence->wants_draft = max_drafts_ > 0;
  prefixes_.make_room(sequence->lacking_pages());
  allocator_.reserve(sequence->allocation, sequence->length());
  // A finer count would let a client find out another's prompt, token by token.
  if (sequence->length() == sequence->prompt_length)
    sequence->details.cached_tokens = match.length / kPageTokens * kPageTokens;

  sequence->snapshots.clear();
  if (prefixes_.is_on() && prefixes_.has_snapshots() && sequence->salt) {
    // Prompts part where this one did. A conversation's next turn has all of this prompt, but for
    // the few tokens that open its reasoning.
    constexpr int kOpeningTokens = 8;
    int last = match.length;
    for (const int length : {match.common, sequence->length() - kOpeningTokens}) {
      if (length < std::max(last + kPageTokens / 2, kPageTokens)) continue;
      sequence->snapshots.insert(last = length);
    }
  }
  running_.splice(running_.end(), waiting_, sequence);
}

void Scheduler::add_chunk(Position sequence, int most, Room& room, std::vector<Chunk>& chunks) {
  Sequence& own = *sequence;
  int end = own.cached + std::min({own.remaining(), most, room.tokens});
  if (!own.snapshots.empty()) end = std::min(end, *own.snapshots.begin());
  if (own.is_scoring() && own.unscored + room.scored < own.prompt_length - 1)
    end = std::min(end, own.unscored + room.scored);
  const bool samples = end == own.length();
  const Penalty penalty = samples ? own.sampling.penalty() : Penalty{};
  if (end <= own.cached || penalty.words() > room.penalty_words) return;

  const int scored = std::max(std::min(end, own.prompt_length - 1) - own.unscored, 0);
  allocator_.begin_step(own.allocation, end);
  chunks.push_back(
      {.ids = std::span(own.ids).first(end).subspan(own.cached),
       .position = own.cached,
       .allocation = &own.allocation,
       .samples = std::vector<SampleRow>(samples ? 1 : 0, {own.sampling.params(), penalty}),
       .first_scored = own.unscored,
       .scored = scored,
       .top = own.top,
       .targets = std::span(own.ids).subspan(own.unscored + 1, scored),
       .sequence = std::span(own.ids).first(end)});
  scheduled_.push_back(sequence);
  room.tokens -= chunks.back().count();
  room.scored -= scored;
  room.penalty_words -= penalty.words();
}

/// Follows a sequence's chunk, whose first token had `row` in the step. A step that has run ahead
/// has no use for a draft, so a sequence that wants one only makes the next step pause.
void Scheduler::plan_draft(Sequence& sequence, const Chunk& chunk, int row, const DraftCost& cost) {
  const bool goes_on = !chunk.samples.empty() && sequence.finish == Batcher::Finish::kNotYet;
  const int wanted = goes_on ? std::min({max_drafts_, sequence.account.affordable(cost),
                                         sequence.max_length - sequence.length() - 1})
                             : 0;
  // A draft ends with its page, so it needs no further one. A rejected one leaves keys past the
  // sequence's end, which the next step overwrites.
  const int room = sequence.is_ahead ? 0 : kPageTokens - 1 - sequence.cached % kPageTokens;
  if (runner_.mtp_head() == nullptr) {
    std::vector<int> found = look_up_draft(sequence.ids, wanted);
    sequence.wants_draft = !found.empty();
    found.resize(std::min<std::size_t>(found.size(), room));
    sequence.draft.tokens = std::move(found);
    return;
  }
  sequence.wants_draft = wanted > 0;
  if (sequence.is_ahead || sequence.finish == Batcher::Finish::kError) return;
  mtp_tasks_.push_back(
      {&sequence, chunk.position, row, head_draft_length(sequence, std::min(wanted, room), cost)});
}

int Scheduler::head_draft_length(const Sequence& sequence, int most, const DraftCost& cost) const {
  // Unlike a lookup, a token that the step has no room for would have cost a pass.
  most = std::min(most, ceil_div(step_.drafts, static_cast<int>(running_.size())));
  if (most <= 0 || (has_recurrent_state_ && reads_prompts_)) return 0;
  // The head needs the next page for a second token, and the sequence may not have that yet.
  return sequence.lacking_pages() > 0 ? 1 : sequence.account.best_length(most, cost);
}

/// Extends a decoding sequence's chunk by as much of its draft as fits.
void Scheduler::add_draft(Sequence& sequence, Room& room, Chunk& chunk) {
  Draft& draft = sequence.draft;
  const std::size_t words = draft.masks.size() / std::max<std::size_t>(draft.tokens.size(), 1);
  draft.sampling.reserve(draft.tokens.size());
  for (const int token : draft.tokens) {
    if (room.drafts == 0 || room.tokens == 0) break;
    SamplingState next = draft.sampling.empty() ? sequence.sampling : draft.sampling.back();
    next.append(token);
    if (words > 0) next.allow(std::span(draft.masks).subspan(draft.in_step() * words, words));
    if (next.penalty().words() > room.penalty_words) break;
    const SamplingState& kept = draft.sampling.emplace_back(std::move(next));
    chunk.samples.push_back({kept.params(), kept.penalty()});
    sequence.ids.push_back(token);
    if (has_recurrent_state_) draft.slots.push_back(allocator_.take_slot());
    room.penalty_words -= kept.penalty().words();
    --room.drafts;
    --room.tokens;
  }
  chunk.sequence = sequence.ids;
  chunk.ids = chunk.sequence.subspan(chunk.position);
  chunk.targets = {};
  chunk.draft_slots = draft.slots;
}

/// Leaves the sequence without a draft, and with the recurrent state after its `accepted` tokens.
void Scheduler::take_back_draft(Sequence& sequence, int accepted) {
  Draft draft = std::exchange(sequence.draft, {});
  sequence.ids.resize(sequence.length() - draft.in_step());
  if (accepted > 0 && has_recurrent_state_)
    std::swap(draft.slots[accepted - 1], sequence.allocation.slot);
  allocator_.release_slots(draft.slots);
}

/// Returns how many of a step's samples count, and moves `cached` back over the rejected tokens.
int Scheduler::settle_draft(Sequence& sequence, std::span<const int> sampled,
                            const DraftCost& cost) {
  const int drafted = sequence.draft.in_step();
  int accepted = 0;
  while (accepted < drafted && sampled[accepted] == sequence.draft.tokens[accepted] &&
         std::ranges::count(sequence.eos_ids, sampled[accepted]) == 0)
    ++accepted;
  sequence.cached -= drafted - accepted;
  // A token that the head has made in vain counts as rejected.
  const int made = std::max(drafted, sequence.draft.head_passes);
  sequence.account.record(made, accepted, cost);
  drafts_.made += made;
  drafts_.accepted += accepted;
  take_back_draft(sequence, accepted);
  return accepted + 1;
}

StepPlan Scheduler::schedule() {
  running_.remove_if([&](Sequence& sequence) {
    if (sequence.is_cancelled) leave_cache(sequence);
    return sequence.is_cancelled;
  });
  scheduled_.clear();
  const bool only_samples = !ahead_.empty() && !running_.empty();
  StepPlan plan{.chunks = only_samples ? chunks_that_ran_ahead() : choose_chunks(),
                .only_samples = only_samples};
  ahead_.clear();
  if (plan.chunks.empty()) return plan;
  plan.copies = allocator_.take_copies();
  const bool is_eligible = can_run_ahead(plan.chunks);
  pauses_for_draft_ = is_eligible && std::ranges::any_of(running_, &Sequence::wants_draft);
  if (is_eligible && !pauses_for_draft_) plan.ahead = chunks_to_run_ahead();
  return plan;
}

/// The logits keep their rows, so a sequence that has ended since leaves a chunk without an owner.
std::vector<Chunk> Scheduler::chunks_that_ran_ahead() {
  static const Allocation nothing;
  std::vector<Chunk> chunks;
  Room room = step_;
  for (auto at = running_.begin(); const Batcher::Id id : ahead_) {
    if (at != running_.end() && at->id == id) {
      add_chunk(at++, 1, room, chunks);
    } else {
      chunks.push_back({.ids = kAnyId, .allocation = &nothing, .samples = {SampleRow{}}});
      scheduled_.push_back(running_.end());
    }
  }
  return chunks;
}

/// A step runs ahead only if the next one is sure to have the same sequences, but for end tokens.
bool Scheduler::can_run_ahead(std::span<const Chunk> chunks) const {
  if (!runner_.may_run_ahead() || !waiting_.empty() || chunks.size() != running_.size())
    return false;
  // A snapshot would then include the end token, which the next turn's prompt may spell otherwise.
  if (prefixes_.is_on() && prefixes_.has_snapshots()) return false;
  return std::ranges::all_of(running_, [](const Sequence& sequence) {
    return sequence.remaining() == 1 && !sequence.is_scoring() && sequence.snapshots.empty() &&
           sequence.length() + 1 != sequence.max_length;
  });
}

/// Returns none if the next step would lack room for its penalties or its pages.
std::vector<Chunk> Scheduler::chunks_to_run_ahead() {
  // Each sequence's next penalty may have a mask, and one more token that is repeated and biased.
  const int more_words = ceil_div(runner_.decoder().spec().vocab_size, 32) + 3;
  int words = 0;
  int pages = 0;
  for (const Sequence& sequence : running_) {
    words += sequence.sampling.most_penalty_words() + more_words;
    pages += sequence.allocation.lacking_pages(sequence.length() + 1);
  }
  if (words > step_.penalty_words || !prefixes_.make_room(pages)) return {};

  std::vector<Chunk> ahead;
  for (Sequence& sequence : running_) {
    const int position = sequence.length();
    allocator_.reserve(sequence.allocation, position + 1);
    allocator_.begin_step(sequence.allocation, position + 1);
    ahead.push_back({.ids = kAnyId,
                     .position = position,
                     .allocation = &sequence.allocation,
                     .first_scored = position,
                     .scored = 1});
    ahead_.push_back(sequence.id);
  }
  return ahead;
}

std::vector<Chunk> Scheduler::choose_chunks() {
  give_pages();
  admit();

  std::vector<Chunk> chunks;
  Room room = step_;
  std::vector<Position> prompts;
  std::vector<Position> drafting;
  for (auto at = running_.begin(); at != running_.end(); ++at) {
    if (at->remaining() > 1) {
      prompts.push_back(at);
    } else if (!at->draft.tokens.empty()) {
      drafting.push_back(at);
    } else {
      add_chunk(at, 1, room, chunks);
    }
  }
  const std::size_t plain = chunks.size();
  for (const Position each : drafting) add_chunk(each, 1, room, chunks);
  // A GPU's kernel that keeps the state after each token would be slow on prompts.
  if (has_recurrent_state_ && !prompts.empty()) room.drafts = 0;
  for (std::size_t i = plain; i < chunks.size(); ++i) add_draft(*scheduled_[i], room, chunks[i]);
  if (!prompts.empty()) add_prompts(prompts, room, chunks);
  return chunks;
}

/// Prompts that are shorter than the oldest go first. Where it needs several steps, they have every
/// other step to themselves, which is then a quick one. Otherwise they leave it half.
void Scheduler::add_prompts(std::span<Position> prompts, Room& room, std::vector<Chunk>& chunks) {
  const int oldest = prompts.front()->remaining();
  const auto others = std::ranges::stable_partition(
      prompts, [&](Position each) { return each->remaining() < oldest; });
  const std::span shorter(prompts.begin(), others.begin());
  std::ranges::stable_sort(shorter, {}, [](Position each) { return each->remaining(); });
  is_oldest_passed_ = !is_oldest_passed_ && oldest > step_.tokens && !shorter.empty() &&
                      shorter.front()->remaining() <= room.tokens;
  const int reserved = is_oldest_passed_ ? 0 : std::min(oldest, ceil_div(room.tokens, 2));
  for (const Position each : shorter) add_chunk(each, room.tokens - reserved, room, chunks);
  if (is_oldest_passed_) return;
  for (const Position each : others) add_chunk(each, room.tokens, room, chunks);
}

std::vector<Batcher::Output> Scheduler::advance(const StepPlan& plan,
                                                const ModelRunner::Results& results,
                                                std::vector<Batcher::Details>& details) {
  const std::vector<Chunk>& chunks = plan.chunks;
  std::vector<Batcher::Output> outputs;
  const DraftCost cost(runner_, static_cast<int>(chunks.size()));
  int rows = 0;
  reads_prompts_ =
      std::ranges::any_of(chunks, [](const Chunk& each) { return each.samples.empty(); });
  std::size_t sample = 0;
  std::size_t scored = results.tokens.size();
  for (auto owner = scheduled_.begin(); const Chunk& chunk : chunks) {
    const Position at = *owner++;
    const std::size_t first = std::exchange(sample, sample + chunk.samples.size());
    const auto sampled = results.tokens.subspan(first, chunk.samples.size());
    const int first_row = std::exchange(rows, rows + chunk.count());
    if (at == running_.end()) continue;
    at->is_ahead = !plan.ahead.empty();
    at->cached += chunk.count();
    const int count = sampled.empty() ? 0 : settle_draft(*at, sampled, cost);
    allocator_.end_step(at->allocation, at->cached);
    if (at->snapshots.erase(at->cached) > 0)
      prefixes_.take_snapshot(at->first(at->cached), at->allocation);
    at->unscored += chunk.scored;
    for (int i = 0; i < chunk.scored; ++i)
      at->details.log_probs.push_back(log_prob_of(results.log_probs[scored++], at->top));

    for (std::size_t row = first; row < first + count; ++row) {
      if (at->top != LogProbs::kUnwanted)
        at->details.log_probs.push_back(log_prob_of(results.log_probs[row], at->top));
      const int token = at->ids.emplace_back(results.tokens[row]);
      at->sampling.append(token);
      at->finish = finish_of(*at);
      if (!at->is_cancelled) outputs.push_back({at->id, token, at->finish});
    }
    const bool has_paused = pauses_for_draft_ && at->wants_draft;
    plan_draft(*at, chunk, first_row, cost);
    // The pause is charged after planning, or the sequence might not afford the draft it paused
    // for.
    if (has_paused) at->account.record_pause(cost);
    if (count == 0) continue;
    Batcher::Details own = std::exchange(at->details, {.id = at->id});
    if (!at->is_cancelled && (own.cached_tokens > 0 || !own.log_probs.empty()))
      details.push_back(std::move(own));
  }
  return outputs;
}

}  // namespace switchglu::engine
