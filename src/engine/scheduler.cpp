#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace switchglu::engine {

namespace {

Batcher::Finish finish_of(const Sequence& sequence) {
  using enum Batcher::Finish;
  const int token = sequence.ids.back();
  if (token == Sample::kNoToken) return kError;
  if (std::ranges::count(sequence.eos_ids, token) > 0) return kStop;
  return sequence.length() < sequence.max_length ? kNotYet : kLength;
}

}  // namespace

Batcher::Id Scheduler::submit(Sequence sequence) {
  sequence.id = next_id_++;
  return waiting_.emplace_back(std::move(sequence)).id;
}

void Scheduler::cancel(Batcher::Id id) {
  waiting_.remove_if([&](const Sequence& sequence) { return sequence.id == id; });
  for (Sequence& sequence : running_) sequence.is_cancelled |= sequence.id == id;
}

int Scheduler::running() const {
  return static_cast<int>(std::ranges::count(running_, false, &Sequence::is_cancelled));
}

std::vector<Chunk> Scheduler::schedule() {
  for (auto at = running_.begin(); at != running_.end();)
    at = at->is_cancelled ? retire(at) : std::next(at);
  std::vector<Chunk> chunks;
  int budget = step_tokens_;
  for (auto at = running_.begin(); budget > 0; ++at) {
    if (at == running_.end()) {
      if (!can_admit()) break;
      running_.splice(at, waiting_, waiting_.begin());
      --at;
    }
    if (!give_pages(at)) break;
    const int count = std::min(at->length() - at->cached, budget);
    const bool samples = at->cached + count == at->length();
    cache_.begin_step(at->allocation, at->cached + count);
    chunks.push_back({std::span(at->ids).first(at->cached + count), at->cached, &at->allocation,
                      samples ? std::optional(at->sampling.params()) : std::nullopt,
                      samples ? at->sampling.penalty() : Penalty{}});
    budget -= count;
  }
  return chunks;
}

/// Admission leaves a page for each running sequence, or the newcomer would soon be preempted.
bool Scheduler::can_admit() const {
  return !waiting_.empty() && running_.size() < max_running_ &&
         waiting_.front().lacking_pages() + std::ssize(running_) <= cache_.available_pages();
}

/// Preempts younger sequences if need be. Returns false if this one had to be preempted too.
bool Scheduler::give_pages(Position sequence) {
  while (sequence->lacking_pages() > cache_.available_pages()) {
    const auto youngest = std::prev(running_.end());
    cache_.release(youngest->allocation);
    youngest->cached = 0;
    waiting_.splice(waiting_.begin(), running_, youngest);
    if (youngest == sequence) return false;
  }
  cache_.reserve(sequence->allocation, sequence->length());
  return true;
}

Scheduler::Position Scheduler::retire(Position sequence) {
  cache_.release(sequence->allocation);
  return running_.erase(sequence);
}

std::vector<Batcher::Output> Scheduler::advance(std::span<const Chunk> chunks,
                                                std::span<const int> tokens) {
  std::vector<Batcher::Output> outputs;
  auto at = running_.begin();
  auto token = tokens.begin();
  for (const Chunk& chunk : chunks) {
    at->cached += chunk.count();
    cache_.end_step(at->allocation, at->cached);
    Batcher::Finish finish = Batcher::Finish::kNotYet;
    if (chunk.sampling) {
      at->ids.push_back(*token++);
      at->sampling.append(at->ids.back());
      finish = finish_of(*at);
      if (!at->is_cancelled) outputs.push_back({at->id, at->ids.back(), finish});
    }
    at = finish == Batcher::Finish::kNotYet ? std::next(at) : retire(at);
  }
  return outputs;
}

}  // namespace switchglu::engine
