// The public `Model`, `LogitReader` and `Batcher`.

#include <algorithm>
#include <mutex>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "core/refuse.h"
#include "engine/scheduler.h"
#include "switchglu/model.h"

namespace switchglu {

namespace {

constexpr std::int64_t kMaxCacheTokens = std::int64_t{1} << 30;

/// Returns the most pages up to `most` for which `fits(pages)`, but at least `least`.
template <class Fits>
int most_pages(int least, int most, const Fits& fits) {
  const auto more = std::views::iota(least + 1, std::max(most, least) + 1);
  return least + static_cast<int>(std::ranges::partition_point(more, fits) - more.begin());
}

int pages_for(const nn::Decoder& decoder, const BatcherLimits& limits) {
  if (limits.sequences < 1 || limits.sequences > BatcherLimits::kMostSequences) {
    refuse("the number of sequences is {}: expected 1 to {}", limits.sequences,
           BatcherLimits::kMostSequences);
  }
  if (const auto tokens = limits.cache_tokens) {
    if (*tokens < 1 || *tokens > kMaxCacheTokens) {
      refuse("cache_tokens is {}: expected 1 to {}", *tokens, kMaxCacheTokens);
    }
    return static_cast<int>(ceil_div(*tokens, kPageTokens));
  }
  const std::size_t budget = backend_for(decoder.device()).free_bytes() / 2;
  const int wanted = limits.sequences * ceil_div(decoder.spec().context_length, kPageTokens);
  const auto bytes = [&](int pages) {
    return decoder.cache_bytes(engine::ModelRunner::cache_shape(decoder, pages, limits.sequences));
  };
  // The recurrent states come first, and the pages have half of what those leave.
  const std::size_t states = bytes(0);
  return most_pages(1, wanted, [&](int pages) { return bytes(pages) <= budget + states / 2; });
}

/// Returns as many pages as the generation can use, or as fit. A prompt that does not fit is
/// refused later.
int pages_for(const nn::Decoder& decoder, const engine::GenerationConfig& defaults,
              const Generation& generation, const Options& options) {
  const auto pages_with = [&](int new_tokens) {
    const std::int64_t length = std::ssize(generation.prompt) + new_tokens;
    return static_cast<int>(
        ceil_div(std::min<std::int64_t>(length, decoder.spec().context_length), kPageTokens));
  };
  // The rest of the process, and the alignment of large buffers, need some room too.
  constexpr std::size_t kMinReserve = 16 << 20;
  const std::size_t free = backend_for(decoder.device()).free_bytes();
  const std::size_t budget = free - std::min(std::max(free / 8, kMinReserve), free);
  const auto fits = [&](int pages) {
    return engine::ModelRunner::total_bytes(decoder, defaults, pages, 1, options) <= budget;
  };
  const int wanted = pages_with(std::max(generation.max_tokens, 1));
  return wanted == pages_with(1) || fits(wanted) ? wanted : most_pages(pages_with(1), wanted, fits);
}

}  // namespace

struct Model::State : nn::Decoder {
  State(const Checkpoint& checkpoint, const ModelOptions& options)
      : State(checkpoint, options, {checkpoint, ModelSpec(checkpoint.config())}) {}
  /// The defaults are read first, so that a fault in them is found before the weights are loaded.
  State(const Checkpoint& checkpoint, const ModelOptions& options, engine::GenerationConfig config)
      : Decoder(checkpoint, options), defaults(std::move(config)) {}

  engine::GenerationConfig defaults;
};

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& path, const ModelOptions& options) {
  const Checkpoint checkpoint(path);
  return Model(
      checkpoint.read_consistently([&] { return std::make_shared<State>(checkpoint, options); }));
}

Model Model::from_weights(const Weights& weights, std::string_view config,
                          const ModelOptions& options) {
  const Checkpoint checkpoint(weights, Config::of_model(Json::parse(config, "config.json")));
  return Model(std::make_shared<State>(checkpoint, options));
}

std::vector<int> Model::generate(const Generation& generation, const Options& options) const {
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
  return LogitReader(*this, prompt, static_cast<int>(prompt.size()) - 1, options).next();
}

std::vector<Plan> Model::plan(std::int64_t tokens, const Options& options) const {
  return state_->plan(tokens, options);
}

std::string_view Model::family() const { return state_->spec().family.name; }
int Model::vocab_size() const { return state_->spec().vocab_size; }
int Model::context_length() const { return state_->spec().context_length; }
std::vector<int> Model::eos_ids() const { return state_->defaults.eos_ids; }
std::vector<std::string> Model::ignored_settings() const { return state_->defaults.ignored; }
Device Model::device() const { return state_->device(); }
DType Model::dtype() const { return state_->dtype(); }
std::size_t Model::weight_bytes() const { return state_->weight_bytes(); }
std::size_t Model::token_bytes() const { return state_->token_bytes(); }

struct LogitReader::State {
  State(const Model& of, std::span<const int> ids, int first_wanted, const Options& options)
      : model(of),
        prompt(ids.begin(), ids.end()),
        length(static_cast<int>(ids.size())),
        first(first_wanted),
        runner(*of.state_, of.state_->defaults, ceil_div(length, kPageTokens), 1, options,
               std::min(length - first, kMostRows)),
        cache(runner.cache_shape(), of.state_->spec().window) {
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
    const engine::Chunk chunk{.ids = std::span(state.prompt).first(end),
                              .position = state.position,
                              .allocation = &state.allocation,
                              .sampling = std::nullopt,
                              .scored = std::max(end - std::max(start, state.position), 0)};
    state.cache.begin_step(state.allocation, end);
    state.runner.run({&chunk, 1});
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
  State(const Model& owner, int pages, int sequences, const Options& options)
      : model(owner.state_),
        runner(*model, model->defaults, pages, sequences, options),
        scheduler(runner.cache_shape(), model->spec().window, runner.step_tokens()) {}

  std::shared_ptr<const Model::State> model;
  engine::ModelRunner runner;
  std::mutex mutex;  ///< guards the next two
  engine::Scheduler scheduler;
  Profile profile;
};

Batcher::Batcher(const Model& model, const BatcherLimits& limits, const Options& options)
    : state_(std::make_unique<State>(model, pages_for(*model.state_, limits), limits.sequences,
                                     options)) {}

Batcher Batcher::for_one(const Model& model, Generation generation, const Options& options) {
  const int pages = pages_for(*model.state_, model.state_->defaults, generation, options);
  Batcher batcher(model, {.cache_tokens = std::int64_t{pages} * kPageTokens}, options);
  batcher.submit(std::move(generation));
  return batcher;
}

Batcher::Batcher(Batcher&& other) noexcept = default;
Batcher& Batcher::operator=(Batcher&& other) noexcept = default;
Batcher::~Batcher() = default;

Batcher::Id Batcher::submit(Generation generation) {
  const engine::GenerationConfig& defaults = state_->model->defaults;
  const int vocabulary = state_->model->spec().vocab_size;
  engine::check_prompt(generation.prompt, vocabulary, max_length() - 1);
  if (generation.max_tokens < 1)
    refuse("max_tokens is {}: expected 1 or more", generation.max_tokens);
  const std::int64_t wanted = std::ssize(generation.prompt) + generation.max_tokens;
  engine::SamplingState sampling(generation, defaults, vocabulary);
  const std::scoped_lock lock(state_->mutex);
  return state_->scheduler.submit(
      {.ids = std::move(generation.prompt),
       .max_length = static_cast<int>(std::min<std::int64_t>(wanted, max_length())),
       .sampling = std::move(sampling),
       .eos_ids = generation.ignore_eos ? std::span<const int>() : defaults.eos_ids});
}

void Batcher::cancel(Id id) {
  const std::scoped_lock lock(state_->mutex);
  state_->scheduler.cancel(id);
}

std::vector<Batcher::Output> Batcher::step() {
  std::unique_lock lock(state_->mutex);
  const std::vector<engine::Chunk> chunks = state_->scheduler.schedule();
  if (chunks.empty()) return {};
  lock.unlock();
  const std::span<const int> tokens = state_->runner.run(chunks);
  lock.lock();
  state_->profile = state_->runner.profile();
  return state_->scheduler.advance(chunks, tokens);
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
