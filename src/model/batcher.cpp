#include "switchglu/batcher.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/refuse.h"
#include "layer/backends.h"
#include "model/decoder.h"
#include "model/sampling.h"

namespace switchglu {
namespace {

constexpr std::int64_t kMostCacheTokens = std::int64_t{1} << 30;

struct Sequence {
  Batcher::Id id = 0;
  std::vector<int> ids;  ///< the prompt, and the new tokens so far
  int most_ids = 0;
  model::SamplingState sampling;
  bool ignore_eos = false;
  bool is_cancelled = false;
  int cached = 0;  ///< of the ids
  std::vector<int> pages = {};

  [[nodiscard]] int length() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] std::size_t lacking_pages() const {
    return ceil_div(length(), kPageTokens) - pages.size();
  }
};

int pages_for(const model::Network& network, const BatcherLimits& limits) {
  if (limits.sequences < 1 || limits.sequences > BatcherLimits::kMostSequences) {
    refuse("the number of sequences is {}: expected 1 to {}", limits.sequences,
           BatcherLimits::kMostSequences);
  }
  if (const auto tokens = limits.cache_tokens) {
    if (*tokens < 1 || *tokens > kMostCacheTokens) {
      refuse("cache_tokens is {}: expected 1 to {}", *tokens, kMostCacheTokens);
    }
    return static_cast<int>(ceil_div(*tokens, kPageTokens));
  }
  const std::size_t fitting =
      backend_for(network.device).free_bytes() / 2 / model::Decoder::page_bytes(network);
  const int wanted = limits.sequences * ceil_div(network.architecture.context, kPageTokens);
  return static_cast<int>(std::clamp<std::size_t>(fitting, 1, wanted));
}

/// As many as the generation can use, or as fit. A prompt that does not fit is refused later.
int pages_for(const model::Network& network, const Generation& generation, const Options& options) {
  const auto pages_with = [&](int new_tokens) {
    const std::int64_t length = std::ssize(generation.prompt) + new_tokens;
    return static_cast<int>(
        ceil_div(std::min<std::int64_t>(length, network.architecture.context), kPageTokens));
  };
  // The rest of the process, and the alignment of large buffers, need some room too.
  constexpr std::size_t kLeastReserve = 16 << 20;
  const std::size_t free = backend_for(network.device).free_bytes();
  const std::size_t budget = free - std::min(std::max(free / 8, kLeastReserve), free);
  int pages = pages_with(std::max(generation.max_tokens, 1));
  while (pages > pages_with(1)) {
    const std::size_t bytes = model::Decoder::total_bytes(network, pages, 1, options);
    if (bytes <= budget) break;
    pages = std::max(pages_with(1), static_cast<int>(budget / ceil_div(bytes, pages)));
  }
  return pages;
}

}  // namespace

/// Only `step` changes a running sequence, but for the mark of `cancel`, so it need not hold the
/// lock while the model runs.
class Batcher::State {
 public:
  State(const std::shared_ptr<const model::Network>& network, const BatcherLimits& limits,
        const Options& options)
      : State(network, pages_for(*network, limits), limits.sequences, options) {}

  Id submit(Generation generation) {
    const model::Network& network = decoder.network();
    model::check_prompt(generation.prompt, network.architecture.vocabulary,
                        decoder.max_length() - 1);
    if (generation.max_tokens < 1)
      refuse("max_tokens is {}: expected 1 or more", generation.max_tokens);
    const std::int64_t wanted = std::ssize(generation.prompt) + generation.max_tokens;
    model::SamplingState sampling(generation, network.defaults, network.architecture.vocabulary);
    Sequence sequence{
        .ids = std::move(generation.prompt),
        .most_ids = static_cast<int>(std::min<std::int64_t>(wanted, decoder.max_length())),
        .sampling = std::move(sampling),
        .ignore_eos = generation.ignore_eos};
    const std::scoped_lock lock(mutex);
    sequence.id = next_id_++;
    return waiting.emplace_back(std::move(sequence)).id;
  }

  void cancel(Id id) {
    const std::scoped_lock lock(mutex);
    waiting.remove_if([&](const Sequence& sequence) { return sequence.id == id; });
    for (Sequence& sequence : running) sequence.is_cancelled |= sequence.id == id;
  }

  std::vector<Output> step() {
    std::unique_lock lock(mutex);
    const std::vector<model::Piece> pieces = schedule();
    if (pieces.empty()) return {};
    lock.unlock();
    const std::span<const int> tokens = decoder.run(pieces);
    lock.lock();
    profile = decoder.profile();
    return advance(pieces, tokens);
  }

  model::Decoder decoder;
  mutable std::mutex mutex;
  std::list<Sequence> waiting, running;  ///< the oldest first
  Profile profile;

 private:
  using Place = std::list<Sequence>::iterator;

  State(std::shared_ptr<const model::Network> network, int pages, int sequences,
        const Options& options)
      : decoder(std::move(network), pages, sequences, options),
        most_running_(sequences),
        free_pages_(pages) {
    std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  }

  /// A piece for each of the first running sequences. Prompts end in the order of their coming, so
  /// those that decode lead.
  std::vector<model::Piece> schedule() {
    for (auto place = running.begin(); place != running.end();) {
      place = place->is_cancelled ? remove(place) : std::next(place);
    }
    std::vector<model::Piece> pieces;
    int room = decoder.step_tokens();
    for (auto place = running.begin(); room > 0; ++place) {
      if (place == running.end()) {
        if (!can_admit()) break;
        running.splice(place, waiting, waiting.begin());
        --place;
      }
      if (!give_pages(place)) break;
      const int count = std::min(place->length() - place->cached, room);
      const bool draws = place->cached + count == place->length();
      pieces.push_back({std::span(place->ids).subspan(place->cached, count), place->cached,
                        place->pages, draws ? std::optional(place->sampling.draw()) : std::nullopt,
                        draws ? place->sampling.penalty() : model::Penalty{}});
      room -= count;
    }
    return pieces;
  }

  /// It leaves a page for each running sequence, or the newcomer would soon give way again.
  [[nodiscard]] bool can_admit() const {
    return !waiting.empty() && running.size() < most_running_ &&
           waiting.front().lacking_pages() + running.size() <= free_pages_.size();
  }

  /// Takes them from younger sequences if need be. False if this one had to give way too.
  bool give_pages(Place place) {
    while (place->lacking_pages() > free_pages_.size()) {
      const auto youngest = std::prev(running.end());
      take_pages(*youngest);
      waiting.splice(waiting.begin(), running, youngest);
      if (youngest == place) return false;
    }
    for (; place->lacking_pages() > 0; free_pages_.pop_back())
      place->pages.push_back(free_pages_.back());
    return true;
  }

  void take_pages(Sequence& sequence) {
    free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
    sequence.pages.clear();
    sequence.cached = 0;
  }

  Place remove(Place place) {
    take_pages(*place);
    return running.erase(place);
  }

  std::vector<Output> advance(std::span<const model::Piece> pieces, std::span<const int> tokens) {
    std::vector<Output> outputs;
    auto place = running.begin();
    auto token = tokens.begin();
    for (const model::Piece& piece : pieces) {
      place->cached += static_cast<int>(piece.ids.size());
      Finish finish = Finish::kNotYet;
      if (piece.draw) {
        place->ids.push_back(*token++);
        place->sampling.append(place->ids.back());
        finish = finish_of(*place);
        if (!place->is_cancelled) outputs.push_back({place->id, place->ids.back(), finish});
      }
      place = finish == Finish::kNotYet ? std::next(place) : remove(place);
    }
    return outputs;
  }

  [[nodiscard]] Finish finish_of(const Sequence& sequence) const {
    const int token = sequence.ids.back();
    if (token == Drawing::kNoToken) return Finish::kError;
    if (!sequence.ignore_eos && std::ranges::count(decoder.network().defaults.eos_ids, token) > 0)
      return Finish::kStop;
    return sequence.length() < sequence.most_ids ? Finish::kNotYet : Finish::kLength;
  }

  std::size_t most_running_;
  std::vector<int> free_pages_;  ///< the last is taken first, so that few are ever touched
  Id next_id_ = 0;
};

Batcher::Batcher(const Model& model, const BatcherLimits& limits, const Options& options)
    : state_(std::make_unique<State>(model.state_, limits, options)) {}

Batcher Batcher::for_one(const Model& model, Generation generation, const Options& options) {
  const int pages = pages_for(*model.state_, generation, options);
  Batcher batcher(model, {.cache_tokens = std::int64_t{pages} * kPageTokens}, options);
  batcher.submit(std::move(generation));
  return batcher;
}

Batcher::Batcher(Batcher&& other) noexcept = default;
Batcher& Batcher::operator=(Batcher&& other) noexcept = default;
Batcher::~Batcher() = default;

Batcher::Id Batcher::submit(Generation generation) { return state_->submit(std::move(generation)); }
void Batcher::cancel(Id id) { state_->cancel(id); }
std::vector<Batcher::Output> Batcher::step() { return state_->step(); }

int Batcher::waiting() const {
  const std::scoped_lock lock(state_->mutex);
  return static_cast<int>(state_->waiting.size());
}

int Batcher::running() const {
  const std::scoped_lock lock(state_->mutex);
  return static_cast<int>(std::ranges::count(state_->running, false, &Sequence::is_cancelled));
}

Profile Batcher::profile() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->profile;
}

int Batcher::max_length() const { return state_->decoder.max_length(); }
std::size_t Batcher::cache_bytes() const { return state_->decoder.cache_bytes(); }
std::size_t Batcher::scratch_bytes() const { return state_->decoder.scratch_bytes(); }

}  // namespace switchglu
