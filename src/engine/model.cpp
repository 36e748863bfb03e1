// The public `Model`, `LogitReader` and `Batcher`.

#include <algorithm>
#include <exception>
#include <mutex>
#include <ranges>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "core/refuse.h"
#include "engine/scheduler.h"
#include "switchglu/model.h"

namespace switchglu {

namespace {

constexpr std::int64_t kMaxCacheTokens = std::int64_t{1} << 30;

/// Returns the largest count up to `most` for which `fits(count)`, but at least `least`.
template <class Fits>
int most_that_fit(int least, int most, const Fits& fits) {
  const auto more = std::views::iota(least + 1, std::max(most, least) + 1);
  return least + static_cast<int>(std::ranges::partition_point(more, fits) - more.begin());
}

/// Returns the free memory once any MTP head that the drafts need has been loaded.
std::size_t free_bytes_for(const engine::LoadedModel& model, bool runs_mtp_head) {
  if (runs_mtp_head) std::ignore = model.mtp_head();
  return model.memory().free_bytes();
}

engine::Capacity capacity_for(const engine::LoadedModel& model, const BatcherLimits& limits,
                              const Options& options) {
  const nn::Decoder& decoder = model.decoder();
  constexpr int kMaxSnapshots = 4 * BatcherLimits::kMostSequences;
  if (limits.sequences < 1 || limits.sequences > BatcherLimits::kMostSequences) {
    refuse("the number of sequences is {}: expected 1 to {}", limits.sequences,
           BatcherLimits::kMostSequences);
  }
  if (const auto tokens = limits.cache_tokens; tokens && (*tokens < 1 || *tokens > kMaxCacheTokens))
    refuse("cache_tokens is {}: expected 1 to {}", *tokens, kMaxCacheTokens);
  if (const auto count = limits.snapshots; count && (*count < 0 || *count > kMaxSnapshots))
    refuse("snapshots is {}: expected 0 to {}", *count, kMaxSnapshots);
  if (limits.speculate < 0 || limits.speculate > BatcherLimits::kMaxDrafts)
    refuse("speculate is {}: expected 0 to {}", limits.speculate, BatcherLimits::kMaxDrafts);

  const int context_pages = ceil_div(decoder.spec().context_length, kPageTokens);
  const auto wanted =
      static_cast<int>(limits.cache_tokens ? ceil_div(*limits.cache_tokens, kPageTokens)
                                           : std::int64_t{limits.sequences} * context_pages);
  const bool runs_mtp_head = limits.speculate > 0 && options.mtp;
  const std::size_t free = free_bytes_for(model, runs_mtp_head);
  engine::Capacity capacity{.pages = wanted,
                            .sequences = limits.sequences,
                            .caches_prefixes = limits.caches_prefixes,
                            .scored_tokens = limits.has_log_probs ? LogitReader::kMostRows : 0,
                            .drafts = limits.speculate,
                            .runs_mtp_head = runs_mtp_head,
                            .caches_experts = true};
  const auto bytes_with = [&](int engine::Capacity::* member, int count) {
    engine::Capacity changed = capacity;
    changed.*member = count;
    return engine::ModelRunner::cache_bytes(model, changed);
  };
  if (limits.caches_prefixes && engine::needs_snapshots(decoder.spec())) {
    constexpr auto kSnapshots = &engine::Capacity::snapshots;
    const std::size_t budget = bytes_with(kSnapshots, 0) + free / 8;
    capacity.snapshots =
        limits.snapshots.value_or(most_that_fit(0, 2 * limits.sequences + 6, [&](int count) {
          return bytes_with(kSnapshots, count) <= budget;
        }));
  }
  if (limits.cache_tokens) return capacity;
  // The recurrent states come first, and the pages have a share of what those leave.
  constexpr auto kPages = &engine::Capacity::pages;
  const std::size_t states = bytes_with(kPages, 0);
  std::size_t budget = free / 2 + states / 2;
  if (model.offloads()) {
    engine::Capacity least = capacity;
    least.pages = 1;
    budget = states +
             (free - std::min(engine::ModelRunner::total_bytes(model, least, options), free)) / 4;
  }
  capacity.pages =
      most_that_fit(1, wanted, [&](int pages) { return bytes_with(kPages, pages) <= budget; });
  return capacity;
}

/// Returns as many pages as the generation can use, or as fit. A prompt that does not fit is
/// refused later.
int pages_for(const engine::LoadedModel& model, const Generation& generation,
              const Options& options, int drafts) {
  const nn::Decoder& decoder = model.decoder();
  const auto pages_with = [&](int new_tokens) {
    const std::int64_t length = std::ssize(generation.prompt) + new_tokens;
    return static_cast<int>(
        ceil_div(std::min<std::int64_t>(length, decoder.spec().context_length), kPageTokens));
  };
  // The rest of the process, and the alignment of large buffers, need some room too.
  constexpr std::size_t kMinReserve = 16 << 20;
  const bool runs_mtp_head = drafts > 0 && options.mtp;
  const std::size_t free = free_bytes_for(model, runs_mtp_head);
  const std::size_t budget = free - std::min(std::max(free / 8, kMinReserve), free);
  const auto fits = [&](int pages) {
    return engine::ModelRunner::total_bytes(
               model, {.pages = pages, .drafts = drafts, .runs_mtp_head = runs_mtp_head},
               options) <= budget;
  };
  const int wanted = pages_with(std::max(generation.max_tokens, 1));
  return wanted == pages_with(1) || fits(wanted) ? wanted
                                                 : most_that_fit(pages_with(1), wanted, fits);
}

}  // namespace

struct Model::State : engine::LoadedModel {
  using LoadedModel::LoadedModel;

  /// A batcher's cache of experts takes all the free memory, so such a model's calls take turns.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn() const {
    return offloads() ? std::unique_lock(turn) : std::unique_lock<std::mutex>();
  }

  mutable std::mutex turn;
};

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Placement Model::place(const std::filesystem::path& path, const ModelOptions& options) {
  const Checkpoint checkpoint(path);
  return engine::place_weights(nn::Loader(checkpoint, options), options);
}

Model Model::load(const std::filesystem::path& path, const ModelOptions& options) {
  const auto checkpoint = std::make_shared<Checkpoint>(path);
  return Model(
      checkpoint->read_consistently([&] { return std::make_shared<State>(checkpoint, options); }));
}

Model Model::from_weights(const Weights& weights, std::string_view config,
                          const ModelOptions& options) {
  const auto checkpoint =
      std::make_shared<Checkpoint>(weights, Config::of_model(Json::parse(config, "config.json")));
  return Model(std::make_shared<State>(checkpoint, options));
}

std::vector<int> Model::generate(const Generation& generation, const Options& options) const {
  const std::unique_lock turn = state_->take_turn();
  Batcher batcher = Batcher::for_one(*this, generation, options);
  std::vector<int> ids;
  while (batcher.waiting() + batcher.running() > 0) {
    for (const Batcher::Output& output : batcher.step()) {
      if (output.finish == Batcher::Finish::kError) {
        throw std::range_error(fmt::format("the logits are not finite in {}", to_string(dtype())));
      }
      ids.push_back(output.token);
    }
  }
  return ids;
}

std::vector<float> Model::logits(std::span<const int> prompt, const Options& options) const {
  const std::unique_lock turn = state_->take_turn();
  return LogitReader(*this, prompt, static_cast<int>(prompt.size()) - 1, options).next();
}

std::vector<float> Model::draft_logits(std::span<const int> prompt, const Options& options) const {
  engine::check_prompt(prompt, vocab_size(), context_length());
  if (!has_mtp_head()) refuse("the checkpoint has no MTP head");
  const int length = static_cast<int>(prompt.size()) - 1;
  if (length == 0) refuse("the prompt has one token: an MTP head needs two");
  engine::ModelRunner runner(
      *state_, {.pages = ceil_div(length, kPageTokens), .runs_mtp_head = true}, options);
  engine::Allocation allocation;
  engine::CacheAllocator(runner.cache_shape(), kMaxContext).reserve(allocation, length);
  for (int position = 0; position < length; position += runner.step_tokens()) {
    const int count = std::min(length - position, runner.step_tokens());
    engine::Chunk chunk{.ids = prompt.subspan(position, count),
                        .position = position,
                        .allocation = &allocation,
                        .sequence = prompt.first(position + count)};
    runner.run({{chunk}});
    chunk.ids = prompt.subspan(position + 1, count);
    chunk.first_scored = length - 1;
    chunk.scored = position + count == length ? 1 : 0;
    runner.run_mtp_head({&chunk, 1});
  }
  return runner.logits(1);
}

std::vector<Plan> Model::plan(std::int64_t tokens, const Options& options) const {
  return state_->decoder().plan(tokens, options);
}

std::string_view Model::family() const { return state_->decoder().spec().family.name; }
int Model::vocab_size() const { return state_->decoder().spec().vocab_size; }
int Model::context_length() const { return state_->decoder().spec().context_length; }
std::vector<int> Model::eos_ids() const { return state_->defaults().eos_ids; }
std::vector<std::string> Model::ignored_settings() const { return state_->defaults().ignored; }
bool Model::has_mtp_head() const { return state_->has_mtp_head(); }
Device Model::device() const { return state_->decoder().device(); }
DType Model::dtype() const { return state_->decoder().dtype(); }
std::size_t Model::weight_bytes() const { return state_->decoder().weight_bytes() + host_bytes(); }

std::size_t Model::host_bytes() const {
  std::size_t bytes = 0;
  for (const nn::HostExperts* layer : state_->decoder().host_experts())
    bytes += layer->host_bytes();
  return bytes;
}

std::size_t Model::token_bytes() const { return state_->decoder().token_bytes(); }

struct LogitReader::State {
  State(const Model& of, std::span<const int> ids, int first_wanted, const Options& options)
      : model(of),
        prompt(ids.begin(), ids.end()),
        length(static_cast<int>(ids.size())),
        first(first_wanted),
        runner(*of.state_,
               {.pages = ceil_div(length, kPageTokens),
                .scored_tokens = std::min(length - first, kMostRows)},
               options),
        cache(runner.cache_shape(), of.state_->decoder().spec().window) {
    cache.reserve(allocation, length);
  }

  Model model;
  std::vector<int> prompt;
  int length, first;
  int position = 0;  ///< the cache has all before it
  engine::ModelRunner runner;
  engine::CacheAllocator cache;
  engine::Allocation allocation;
};

LogitReader::LogitReader(const Model& model, std::span<const int> prompt, int first,
                         const Options& options) {
  engine::check_prompt(prompt, model.vocab_size(), model.context_length());
  if (first < 0 || first >= std::ssize(prompt))
    refuse("the first position is {}: expected 0 to {}", first, prompt.size() - 1);
  state_ = std::make_shared<State>(model, prompt, first, options);
}

std::vector<float> LogitReader::next() {
  State& state = *state_;
  const int start = std::max(state.position, state.first);
  const int rows = std::min(state.length - start, kMostRows);
  std::vector<float> logits;
  while (state.position < start + rows) {
    const int end = std::min(start + rows, state.position + state.runner.step_tokens());
    const std::span<const int> sequence = std::span(state.prompt).first(end);
    const engine::Chunk chunk{.ids = sequence.subspan(state.position),
                              .position = state.position,
                              .allocation = &state.allocation,
                              .first_scored = std::max(start, state.position),
                              .scored = std::max(end - std::max(start, state.position), 0),
                              .sequence = sequence};
    state.cache.begin_step(state.allocation, end);
    state.runner.run({{chunk}});
    state.cache.end_step(state.allocation, end);
    state.position = end;
    const std::vector<float> more = state.runner.logits(chunk.scored);
    logits.insert(logits.end(), more.begin(), more.end());
  }
  return logits;
}

/// Only `step` changes a running sequence, but for the mark of `cancel`, so it need not hold the
/// lock while the model runs.
class Batcher::State {
 public:
  State(const Model& owner, const engine::Capacity& capacity, const Options& options)
      : model(owner.state_), runner(*model, capacity, options), scheduler(runner, capacity) {}

  /// Waits for any pass that has run ahead of sequences that have ended since. Its failure harms
  /// only the prefixes that they have left.
  void drain(std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    const bool has_succeeded = runner.drain();
    lock.lock();
    if (!has_succeeded) scheduler.restart();
  }

  std::shared_ptr<const Model::State> model;
  engine::ModelRunner runner;
  std::vector<Details> details;
  std::exception_ptr failure;  ///< of the MTP head, after a step whose tokens still had to go out
  std::mutex mutex;            ///< guards the next two
  engine::Scheduler scheduler;
  Profile profile;
};

Batcher::Batcher(const Model& model, const BatcherLimits& limits, const Options& options)
    : state_(
          std::make_unique<State>(model, capacity_for(*model.state_, limits, options), options)) {}

Batcher Batcher::for_one(const Model& model, Generation generation, const Options& options,
                         int speculate) {
  const int pages = pages_for(*model.state_, generation, options,
                              std::clamp(speculate, 0, BatcherLimits::kMaxDrafts));
  Batcher batcher(model,
                  {.cache_tokens = std::int64_t{pages} * kPageTokens,
                   .has_log_probs = generation.log_probs.has_value(),
                   .speculate = speculate},
                  options);
  batcher.submit(std::move(generation));
  return batcher;
}

Batcher::Batcher(Batcher&& other) noexcept = default;
Batcher& Batcher::operator=(Batcher&& other) noexcept = default;
Batcher::~Batcher() = default;

Batcher::Id Batcher::submit(Generation generation) {
  const engine::GenerationConfig& defaults = state_->model->defaults();
  const int vocabulary = state_->model->decoder().spec().vocab_size;
  engine::check_prompt(generation.prompt, vocabulary, max_length() - 1);
  if (generation.max_tokens < 1)
    refuse("max_tokens is {}: expected 1 or more", generation.max_tokens);
  if (const std::optional<int> top = generation.log_probs) {
    const int most = std::min(LogProbs::kMaxTop, vocabulary);
    if (*top < 0 || *top > most)
      refuse("the log-probabilities of {} likeliest tokens are wanted: expected 0 to {}", *top,
             most);
    if (!state_->runner.largest_step().has_log_probs)
      refuse("log_probs needs a batcher that has_log_probs");
  } else if (generation.scores_prompt) {
    refuse("scores_prompt needs log_probs");
  }
  const auto length = static_cast<int>(generation.prompt.size());
  const std::int64_t wanted = std::int64_t{length} + generation.max_tokens;
  engine::SamplingState sampling(generation, defaults, vocabulary);
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.submit(
      {.ids = std::move(generation.prompt),
       .prompt_length = length,
       .max_length = static_cast<int>(std::min<std::int64_t>(wanted, max_length())),
       .sampling = std::move(sampling),
       .eos_ids = generation.ignore_eos ? std::span<const int>() : defaults.eos_ids,
       .salt = std::move(generation.cache_salt),
       .top = generation.log_probs.value_or(LogProbs::kUnwanted),
       .unscored = generation.scores_prompt ? 0 : length - 1});
}

void Batcher::cancel(Id id) {
  const std::scoped_lock lock(state_->mutex);
  state_->scheduler.cancel(id);
}

std::vector<Batcher::Output> Batcher::step() {
  state_->details.clear();
  if (state_->failure) std::rethrow_exception(std::exchange(state_->failure, nullptr));
  std::unique_lock lock(state_->mutex);
  const engine::StepPlan plan = state_->scheduler.schedule();
  if (plan.chunks.empty()) {
    state_->drain(lock);
    return {};
  }
  lock.unlock();
  engine::ModelRunner::Results results;
  try {
    results = state_->runner.run(plan);
  } catch (...) {
    lock.lock();
    state_->scheduler.restart();
    throw;
  }
  lock.lock();
  state_->profile = state_->runner.profile();
  std::vector<Output> outputs = state_->scheduler.advance(plan, results, state_->details);

  if (std::vector<engine::MtpTask> tasks = state_->scheduler.take_mtp_tasks(); !tasks.empty()) {
    lock.unlock();
    try {
      engine::draft_with_mtp_head(state_->runner, std::move(tasks));
    } catch (...) {
      state_->failure = std::current_exception();
    }
    lock.lock();
  }
  state_->failure ? state_->scheduler.restart() : state_->scheduler.retire();
  if (state_->scheduler.waiting() == 0) state_->failure = nullptr;  // It has harmed no sequence.
  // There may be no further step, and the CPU's thread would then poll the mailbox for ever.
  if (!plan.ahead.empty() && state_->scheduler.running() == 0 && state_->model->offloads())
    state_->drain(lock);
  return outputs;
}

const std::vector<Batcher::Details>& Batcher::details() const { return state_->details; }

void Batcher::allow(Id id, std::span<const std::uint32_t> tokens) {
  const std::scoped_lock lock(state_->mutex);
  engine::Sequence* sequence = state_->scheduler.find(id);
  if (sequence == nullptr) return;
  const std::size_t words = ceil_div(state_->model->decoder().spec().vocab_size, 32);
  engine::Draft& draft = sequence->draft;
  const std::size_t masks = std::max<std::size_t>(tokens.size() / words, 1);
  if (tokens.size() != masks * words || masks > 1 + draft.tokens.size()) {
    refuse("the allowed tokens have {} words: expected {} for each of at most {} masks",
           tokens.size(), words, 1 + draft.tokens.size());
  }
  sequence->sampling.allow(tokens.first(words));
  draft.tokens.resize(masks - 1);
  draft.masks.assign(tokens.subspan(words).begin(), tokens.end());
}

std::vector<int> Batcher::draft(Id id) const {
  const std::scoped_lock lock(state_->mutex);
  const engine::Sequence* sequence = state_->scheduler.find(id);
  return sequence == nullptr ? std::vector<int>() : sequence->draft.tokens;
}

double Batcher::cache_usage() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.cache_usage();
}

std::int64_t Batcher::preemptions() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.preemptions();
}

Batcher::Drafts Batcher::drafts() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.drafts();
}

std::optional<ExpertCacheUsage> Batcher::expert_cache() const {
  return state_->runner.expert_cache();
}

int Batcher::waiting() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.waiting();
}

int Batcher::running() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.running();
}

Profile Batcher::profile() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->profile;
}

int Batcher::max_length() const { return state_->runner.max_length(); }
std::size_t Batcher::cache_bytes() const { return state_->runner.cache_bytes(); }
std::size_t Batcher::scratch_bytes() const { return state_->runner.scratch_bytes(); }

}  // namespace switchglu
