#include "engine/runner.h"

#include <algorithm>
#include <exception>

#include "core/arena.h"
#include "core/refuse.h"

namespace switchglu::engine {

namespace {

/// Prefill is chunked, in chunks that are long enough to keep the experts' arithmetic busy.
int step_tokens_for(const nn::Decoder& decoder, const Capacity& capacity) {
  const int chunk = decoder.device() == Device::cpu() ? 512 : 4096;
  return std::max(std::min(chunk / kPageTokens, capacity.pages) * kPageTokens, capacity.sequences);
}

nn::CacheShape shape_for(const nn::Decoder& decoder, const Capacity& capacity) {
  return cache_shape(decoder.spec(), capacity, step_tokens_for(decoder, capacity));
}

const nn::Decoder* mtp_head_for(const LoadedModel& model, const Capacity& capacity) {
  return capacity.runs_mtp_head ? model.mtp_head() : nullptr;
}

/// A GPU divides the context among its SMs for a tile of several tokens only where heads are narrow
/// and see every key. Other models verify a draft by flash-decoding, a token at a time.
bool splits_short_tiles(const ModelSpec& model, const Capacity& capacity) {
  return capacity.drafts > 0 && std::ranges::any_of(model.layers, [](const LayerSpec& layer) {
           const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
           return attention != nullptr &&
                  (attention->heads.head_dim > ShortTiles::kMaxHeadDim || attention->index);
         });
}

/// N-grams need the host before the next forward pass.
bool can_run_ahead(const nn::Decoder& decoder, const Options& options) {
  return options.runs_ahead.value_or(decoder.device() != Device::cpu()) && !options.profile &&
         decoder.ngram_bytes() == 0;
}

Step::Size largest_step_of(const LoadedModel& model, const Capacity& capacity) {
  const nn::Decoder& decoder = model.decoder();
  const GenerationConfig& config = model.defaults();
  const int tokens = step_tokens_for(decoder, capacity);
  const std::int64_t sequences = capacity.sequences;
  const int samples = std::min(capacity.sequences + step_drafts(decoder.spec(), capacity), tokens);
  const int tiles_each = splits_short_tiles(decoder.spec(), capacity) ? ShortTiles::kMaxTokens : 1;
  const int vocabulary = decoder.spec().vocab_size;
  const int longest = ceil_div(shape_for(decoder, capacity).max_length, kPageTokens);
  const std::int64_t pages = capacity.caches_prefixes ? sequences * longest : capacity.pages;
  // A token in the cache may be both repeated and biased, which takes three words. Where shared
  // pages make the sequences longer than that together, the scheduler lets some wait.
  const std::int64_t distinct =
      std::min(std::int64_t{capacity.pages} * kPageTokens, sequences * vocabulary);
  const std::int64_t each = 2L * Sampling::kMaxBiases + ceil_div(vocabulary, 32) +
                            std::ssize(config.suppress_tokens) +
                            std::ssize(config.begin_suppress_tokens) + std::ssize(config.eos_ids);
  return {.batch = {.tokens = tokens,
                    .sequences = capacity.sequences,
                    .tile_count = tokens / kPageTokens + capacity.sequences * tiles_each,
                    .logit_count = std::min(samples + capacity.scored_tokens, tokens)},
          .samples = samples,
          .pages = static_cast<int>(decoder.spec().window < kMaxContext ? 2 * pages : pages),
          .penalty_words = static_cast<int>(3 * distinct + samples * each),
          .has_log_probs = capacity.scored_tokens > 0,
          .has_draft_slots = capacity.drafts > 0};
}

/// Decoding steps are replayed, and so are those of a lone sequence with a draft. The drafts of a
/// batch come in too many shapes. An MTP head samples once for each sequence, or not at all.
bool has_graph(const nn::Decoder& decoder, const Step::Size& size) {
  const nn::Batch& batch = size.batch;
  if (decoder.is_mtp_head()) {
    return (size.samples == 0 || size.samples == batch.sequences) &&
           (batch.decode_tokens == batch.tokens ||
            (batch.sequences == 1 && batch.short_tiles.tokens == batch.tokens));
  }
  return size.is_decoding() ||
         (batch.sequences == 1 && size.samples == batch.tokens &&
          batch.logit_count == batch.tokens && batch.short_tiles.tokens == batch.tokens);
}

}  // namespace

ModelRunner::Scratch::Scratch(void* buffer, const LoadedModel& model, const Capacity& capacity,
                              const Options& options) {
  const nn::Decoder& decoder = model.decoder();
  const nn::Decoder* mtp_head = mtp_head_for(model, capacity);
  const Step::Size largest = largest_step_of(model, capacity);
  const nn::CacheShape cache = shape_for(decoder, capacity);
  std::size_t workspace_bytes = 0;
  for (const nn::Decoder* each : {&decoder, mtp_head}) {
    if (each == nullptr) continue;
    const nn::Forward pass = each->begin_pass(largest.batch, cache, nullptr, options);
    workspace_bytes = std::max(workspace_bytes, each->workspace_bytes(pass));
    step_bytes = std::max(step_bytes, Step(nullptr, largest, *each).bytes);
  }

  Arena arena(buffer);
  for (const RopeSpec& rope : decoder.spec().ropes) {
    const auto pairs = static_cast<int>(rope.frequencies.size());
    cos_sin.push_back(arena.take<Rotary::CosSin>(std::int64_t{cache.max_length} * pairs));
    ropes.push_back({cos_sin.back(), pairs, rope.distance});
  }
  step = arena.take<std::byte>(static_cast<std::int64_t>(step_bytes));
  logits = arena.take<float>(std::int64_t{largest.batch.logit_count} * decoder.spec().vocab_size);
  unpenalized = arena.take<float>(
      largest.has_log_probs ? std::int64_t{largest.samples} * decoder.spec().vocab_size : 0);
  if (mtp_head != nullptr) {
    hidden = arena.take<float>(std::int64_t{largest.batch.tokens} * decoder.spec().streams *
                               decoder.spec().hidden_size);
  }
  workspace = arena.take<std::byte>(0);
  bytes = arena.used() + workspace_bytes;
}

ModelRunner::ModelRunner(const LoadedModel& model, const Capacity& capacity, const Options& options)
    : decoder_(model.decoder()),
      mtp_head_(mtp_head_for(model, capacity)),
      options_(options),
      splits_short_tiles_(splits_short_tiles(decoder_.spec(), capacity)),
      may_run_ahead_(can_run_ahead(decoder_, options)),
      largest_(largest_step_of(model, capacity)),
      shape_(shape_for(decoder_, capacity)),
      cache_bytes_(cache_bytes(model, capacity)),
      scratch_(nullptr, model, capacity, options) {
  const Device device = decoder_.device();
  const int sequences = capacity.sequences;
  taken_.push_back(model.memory().take(
      fmt::format("a cache of {} tokens {}and its scratch memory{}",
                  std::int64_t{capacity.pages} * kPageTokens,
                  sequences > 1 ? fmt::format("for {} sequences ", sequences) : "",
                  model.offloads() ? ", with room for two layers of experts," : ""),
      total_bytes(model, capacity, options)));
  scratch_memory_ = allocate(device, scratch_bytes());
  scratch_ = Scratch(scratch_memory_.get(), model, capacity, options);
  cache_ = allocate(device, cache_bytes());
  mtp_cache_ = static_cast<std::byte*>(cache_.get()) +
               decoder_.lay_out_cache(cache_.get(), shape_, &state_arrays_);
  if (mtp_head_ != nullptr) mtp_head_->lay_out_cache(mtp_cache_, shape_, &state_arrays_);
  stream_ = backend_for(device).make_stream();
  stream_->clear(cache_.get(), cache_bytes_);
  has_sampled_ = backend_for(device).make_event();
  host_step_ = stream_->allocate_pinned((may_run_ahead_ ? kUploadCount : 1) * scratch_.step_bytes);
  sampled_ = stream_->allocate_pinned(largest_.samples * sizeof(int));
  if (largest_.has_log_probs)
    log_probs_ = stream_->allocate_pinned(largest_.batch.logit_count * sizeof(LogProbs::Result));
  if (options.profile) profiler_.emplace(decoder_, *stream_, step_tokens());
  if (model.offloads())
    make_expert_cache(model, capacity.caches_experts ? model.max_cached_share() : 0);
}

void ModelRunner::make_expert_cache(const LoadedModel& model, double max_share) {
  // CUDA graphs, kernels that load late, and other programs need some of the device too.
  constexpr std::size_t kMaxReserve = 256 << 20;
  const auto layers = decoder_.host_experts();
  // The budget has counted the fixed part already, and the device has not.
  const std::size_t on_device = backend_for(decoder_.device()).free_bytes();
  const std::size_t unmade = std::min(nn::ExpertCache::fixed_bytes(layers, true), on_device);
  const std::size_t free = std::min(model.memory().free_bytes(), on_device - unmade);
  const std::size_t room = free - std::min(free / 16, kMaxReserve);
  const std::vector<int> slots =
      nn::divide_slots(nn::ExpertCache::sizes_of(layers), room, max_share);
  expert_cache_ = std::make_unique<nn::ExpertCache>(layers, slots, true, options_);
  taken_.push_back(
      model.memory().count(expert_cache_->bytes() - nn::ExpertCache::fixed_bytes(layers, true)));
}

std::size_t ModelRunner::cache_bytes(const LoadedModel& model, const Capacity& capacity) {
  const nn::CacheShape shape = shape_for(model.decoder(), capacity);
  const nn::Decoder* mtp_head = mtp_head_for(model, capacity);
  return model.decoder().cache_bytes(shape) +
         (mtp_head != nullptr ? mtp_head->cache_bytes(shape) : 0);
}

std::size_t ModelRunner::total_bytes(const LoadedModel& model, const Capacity& capacity,
                                     const Options& options) {
  return cache_bytes(model, capacity) + Scratch(nullptr, model, capacity, options).bytes +
         nn::ExpertCache::fixed_bytes(model.decoder().host_experts(), true);
}

bool ModelRunner::drain() noexcept {
  try {
    finish();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// With experts in host memory this thread sleeps, since those need every processor.
void ModelRunner::finish() {
  if (!expert_cache_) {
    stream_->synchronize();
    return;
  }
  nn::HostChannel& channel = expert_cache_->channel();
  expert_cache_->end_step();
  has_sampled_->record(stream_->handle());
  has_sampled_->wait();
  channel.listen(false);
  channel.check();
}

void ModelRunner::copy(const CacheCopy& copy) {
  for (const auto& [pool, data, bytes] : state_arrays_) {
    if (pool == copy.pool) stream_->copy(data + copy.to * bytes, data + copy.from * bytes, bytes);
  }
}

/// The tables grow with the longest sequence, so that a long context costs nothing until it is
/// used.
void ModelRunner::extend_cos_sin(std::span<const Chunk> chunks) {
  constexpr int kPositionsAtOnce = 256;
  int needed = 0;
  for (const Chunk& chunk : chunks) needed = std::max(needed, chunk.position + chunk.count());
  if (needed <= cos_sin_positions_) return;
  const int end = std::min(round_up(needed, kPositionsAtOnce), max_length());
  for (std::size_t i = 0; const RopeSpec& rope : decoder_.spec().ropes) {
    const auto table = rope.cos_sin(cos_sin_positions_, end - cos_sin_positions_);
    stream_->copy(scratch_.cos_sin[i++] + cos_sin_positions_ * rope.frequencies.size(),
                  table.data(), std::span(table).size_bytes());
    stream_->synchronize();
  }
  cos_sin_positions_ = end;
}

void ModelRunner::enqueue(const nn::Decoder& decoder, const Step& step) {
  nn::Forward pass = decoder.begin_pass(step.batch, shape_, stream_->handle(), options_);
  pass.context.workspace = scratch_.workspace;
  pass.ropes = scratch_.ropes;
  pass.hidden = scratch_.hidden;
  pass.only_appends = decoder.is_mtp_head() && step.batch.logit_count == 0;
  pass.expert_cache = expert_cache_.get();
  Profiler* profiler = profiler_ && !decoder.is_mtp_head() ? &*profiler_ : nullptr;
  pass.observer = profiler;
  decoder.forward(pass, decoder.is_mtp_head() ? mtp_cache_ : cache_.get(), scratch_.logits);
  enqueue_sampling(step);
  if (profiler != nullptr) profiler->end();
}

void ModelRunner::enqueue_sampling(const Step& step) {
  nn::Forward pass = decoder_.begin_pass(step.batch, shape_, stream_->handle(), options_);
  pass.context.workspace = scratch_.workspace;
  const int samples = step.size.samples;
  const int vocabulary = decoder_.spec().vocab_size;
  auto* sampled = static_cast<int*>(sampled_.get());
  const bool is_penalized = step.size.penalty_words > 0;
  if (is_penalized) {
    pass.run(Penalties{samples, vocabulary, scratch_.logits, step.penalties, step.batch.page_tables,
                       step.size.has_log_probs ? scratch_.unpenalized : nullptr});
  }
  if (samples > 0) pass.run(Sample{samples, vocabulary, scratch_.logits, step.sampling, sampled});
  if (step.size.has_log_probs && step.batch.logit_count > 0) {
    pass.run(LogProbs{.count = step.batch.logit_count,
                      .vocabulary = vocabulary,
                      .logits = scratch_.logits,
                      .samples = samples,
                      .sampled = sampled,
                      .sampled_logits = is_penalized ? scratch_.unpenalized : scratch_.logits,
                      .rows = step.log_probs,
                      .results = static_cast<LogProbs::Result*>(log_probs_.get())});
  }
}

void ModelRunner::launch(const nn::Decoder& decoder, const Step& step) {
  has_graph(decoder, step.size) ? launch_graph(decoder, step) : enqueue(decoder, step);
}

void ModelRunner::launch_graph(const nn::Decoder& decoder, const Step& step) {
  const Step::Size& size = step.size;
  Stream::Work& replay = graphs_[{.tiles = size.batch.short_tiles,
                                  .decode_tokens = size.batch.decode_tokens,
                                  .samples = size.samples,
                                  .is_mtp_head = decoder.is_mtp_head(),
                                  .is_penalized = size.penalty_words > 0,
                                  .has_log_probs = size.has_log_probs,
                                  .has_draft_slots = size.has_draft_slots,
                                  .may_chain_cache = may_chain_cache(),
                                  .reads_sampled = step.batch.ids == sampled_.get()}];
  if (!replay) replay = stream_->capture([this, &decoder, step] { enqueue(decoder, step); });
  replay();
}

Step ModelRunner::upload(const nn::Decoder& decoder, std::span<const Chunk> chunks, Upload buffer) {
  const Step::Size size = Step::Size::of(chunks, splits_short_tiles_);
  void* on_host = static_cast<std::byte*>(host_step_.get()) + buffer * scratch_.step_bytes;
  extend_cos_sin(chunks);
  const Step step(scratch_.step, size, decoder);
  Step(on_host, size, decoder).fill(chunks, decoder);
  stream_->copy(scratch_.step, on_host, step.bytes);
  return step;
}

void ModelRunner::launch_on_sampled(const nn::Decoder& decoder, Step step) {
  step.batch.ids = static_cast<int*>(sampled_.get());
  launch_graph(decoder, step);
}

/// It returns once the step before has sampled, and all uploads have left the host.
void ModelRunner::run_ahead(std::span<const Chunk> chunks) {
  if (mtp_head_ != nullptr) {
    // The head appends its keys and values now, since the next pass replaces the hidden states.
    std::vector<Chunk> keys;
    for (int row = 0; const Chunk& chunk : chunks) {
      keys.push_back({.ids = chunk.ids,
                      .position = chunk.position - 1,
                      .allocation = chunk.allocation,
                      .hidden_row = row++});
    }
    launch_on_sampled(*mtp_head_, upload(*mtp_head_, keys, kHeadKeys));
  }
  const Step step = upload(decoder_, chunks, kPassAhead);
  if (expert_cache_) expert_cache_->begin_pass(*stream_);
  has_sampled_->record(stream_->handle());
  launch_on_sampled(decoder_, step);
  has_sampled_->wait();
  if (expert_cache_) expert_cache_->channel().check();
}

ModelRunner::Results ModelRunner::run(const StepPlan& plan) {
  try {
    if (expert_cache_) expert_cache_->channel().listen(true);
    for (const CacheCopy& each : plan.copies) copy(each);
    const Step step = upload(decoder_, plan.chunks);
    if (expert_cache_ && !plan.only_samples) expert_cache_->begin_pass(*stream_);
    // Planning is pure, so these are also the plans that a graph holds.
    if (options_.trace) decoder_.trace(step.batch.tokens, options_, expert_cache_.get());
    if (expert_cache_ && !has_graph(decoder_, step.size))
      expert_cache_->prefetch(step.batch.tokens, decoder_.top_k(), *stream_);
    plan.only_samples ? enqueue_sampling(step) : launch(decoder_, step);
    plan.ahead.empty() ? finish() : run_ahead(plan.ahead);
    if (profiler_) profiler_->collect(step.size, profile_);
    return results_of(step);
  } catch (...) {
    drain();  // What has been enqueued may still need the CPU's experts.
    throw;
  }
}

ModelRunner::Results ModelRunner::run_mtp_head(std::span<const Chunk> chunks) {
  const Step step = upload(*mtp_head_, chunks);
  launch(*mtp_head_, step);
  stream_->synchronize();
  return results_of(step);
}

ModelRunner::Results ModelRunner::results_of(const Step& step) const {
  const Step::Size& size = step.size;
  return {std::span(static_cast<const int*>(sampled_.get()), size.samples),
          std::span(static_cast<const LogProbs::Result*>(log_probs_.get()),
                    size.has_log_probs ? size.batch.logit_count : 0)};
}

std::vector<float> ModelRunner::logits(int rows) {
  std::vector<float> logits(static_cast<std::size_t>(rows) * decoder_.spec().vocab_size);
  stream_->copy(logits.data(), scratch_.logits, std::span(logits).size_bytes());
  stream_->synchronize();
  return logits;
}

void check_prompt(std::span<const int> prompt, int vocabulary, int max_tokens) {
  if (prompt.empty()) refuse("the prompt is empty: expected at least one token");
  if (std::ssize(prompt) > max_tokens) {
    refuse("the prompt has {} tokens, but there is room for at most {}", prompt.size(), max_tokens);
  }
  const auto invalid =
      std::ranges::find_if(prompt, [&](int id) { return id < 0 || id >= vocabulary; });
  if (invalid != prompt.end()) {
    refuse("the prompt has the id {} at position {}: expected 0 to {}", *invalid,
           invalid - prompt.begin(), vocabulary - 1);
  }
}

}  // namespace switchglu::engine
