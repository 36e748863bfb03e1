#include "engine/runner.h"

#include <algorithm>
#include <set>

#include "core/arena.h"
#include "core/refuse.h"

namespace switchglu::engine {

namespace {

int event_of(nn::Observer::Stage stage, int layer) { return 3 * layer + static_cast<int>(stage); }

/// Prefill is chunked, in chunks that are long enough to keep the experts' arithmetic busy.
Step::Size largest_step(const nn::Decoder& decoder, const GenerationConfig& config, int pages,
                        int sequences) {
  const int chunk = decoder.device() == Device::cpu() ? 512 : 4096;
  const int tokens = std::max(std::min(chunk / kPageTokens, pages) * kPageTokens, sequences);
  // A sequence's repeated tokens are distinct, and all of them have a place in the cache.
  const std::int64_t repeated = std::min(std::int64_t{pages} * kPageTokens,
                                         std::int64_t{sequences} * decoder.spec().vocab_size);
  const std::int64_t suppressed = std::ssize(config.suppress_tokens) +
                                  std::ssize(config.begin_suppress_tokens) +
                                  std::ssize(config.eos_ids);
  return {
      {.tokens = tokens, .tile_count = tokens / kPageTokens + sequences, .logit_count = sequences},
      pages,
      static_cast<int>(repeated + sequences * suppressed)};
}

}  // namespace

Step::Size Step::Size::of(std::span<const Chunk> chunks) {
  Size size;
  for (const Chunk& chunk : chunks) {
    const auto count = static_cast<int>(chunk.ids.size());
    if (count == 1 && size.batch.decode_tokens == size.batch.tokens) ++size.batch.decode_tokens;
    size.batch.tokens += count;
    size.batch.tile_count += ceil_div(count, kPageTokens);
    size.batch.logit_count += chunk.sampling ? 1 : 0;
    size.pages += static_cast<int>(chunk.pages.size());
    size.penalized +=
        static_cast<int>(chunk.penalty.repeated.size() + chunk.penalty.suppressed.size());
  }
  return size;
}

Step::Step(void* buffer, const Size& step_size) : size(step_size), batch(step_size.batch) {
  Arena arena(buffer);
  batch.ids = arena.take<int>(batch.tokens);
  batch.positions = arena.take<RopeAppend::Token>(batch.tokens);
  batch.tiles = arena.take<QueryTile>(batch.tile_count);
  batch.logit_rows = arena.take<int>(batch.logit_count);
  sampling = arena.take<SamplingParams>(batch.logit_count);
  penalties = arena.take<Penalties::Row>(size.penalized > 0 ? batch.logit_count : 0);
  batch.page_tables = arena.take<int>(std::int64_t{size.pages} + size.penalized);
  bytes = arena.used();
}

void Step::fill(std::span<const Chunk> chunks) const {
  int token = 0;
  int tile = 0;
  int row = 0;
  int page = 0;
  int penalized = size.pages;
  for (const Chunk& chunk : chunks) {
    const auto count = static_cast<int>(chunk.ids.size());
    for (int i = 0; i < count; ++i, ++token) {
      const int position = chunk.position + i;
      if (i % kPageTokens == 0)
        batch.tiles[tile++] = {token, std::min(count - i, kPageTokens), position, page};
      batch.ids[token] = chunk.ids[i];
      batch.positions[token] = {position, chunk.pages[position / kPageTokens]};
    }
    for (const int each : chunk.pages) batch.page_tables[page++] = each;
    const std::optional<SamplingParams> params = chunk.sampling;
    if (!params) continue;
    sampling[row] = *params;
    if (size.penalized > 0) {
      const auto& [repetition_penalty, repeated, suppressed] = chunk.penalty;
      penalties[row] = {penalized, static_cast<int>(repeated.size()),
                        static_cast<int>(suppressed.size()), repetition_penalty};
      for (const std::span<const int> list : {repeated, suppressed}) {
        for (const int id : list) batch.page_tables[penalized++] = id;
      }
    }
    batch.logit_rows[row++] = token - 1;
  }
}

Profiler::Profiler(const nn::Decoder& decoder, Stream& stream, int max_tokens)
    : decoder_(decoder),
      stream_(stream),
      max_tokens_(max_tokens),
      strides_(decoder.layers().size()),
      ids_(allocate(decoder.device(),
                    sizeof(std::int32_t) * strides_.size() * max_tokens * kMaxTopK)) {}

std::int32_t* Profiler::ids_of(int layer) const {
  return static_cast<std::int32_t*>(ids_.get()) + layer * max_tokens_ * kMaxTopK;
}

void Profiler::begin(Stage stage, int layer) { stream_.record_event(event_of(stage, layer)); }

void Profiler::routed(int layer, const TopKOutput& routing, int tokens) {
  strides_[layer] = routing.stride;
  stream_.copy(ids_of(layer), routing.ids, sizeof(std::int32_t) * tokens * routing.stride);
}

void Profiler::collect(const Step::Size& size, Profile& profile) const {
  Profile::Phase& phase = size.is_decoding() ? profile.decode : profile.prefill;
  const auto seconds = [&](Stage stage, int layer) {
    return stream_.elapsed_seconds(event_of(stage, layer), event_of(stage, layer) + 1);
  };
  const auto layers = static_cast<int>(strides_.size());
  double experts = 0;
  int routers = 0;
  for (int layer = 0; layer < layers; ++layer) {
    phase.attention += seconds(Stage::kMixer, layer);
    phase.router += seconds(Stage::kRouter, layer);
    phase.experts += seconds(Stage::kExperts, layer);
    const auto* moe = std::get_if<nn::Moe>(&decoder_.layers()[layer].feed_forward);
    if (moe == nullptr) continue;
    std::vector<std::int32_t> ids(static_cast<std::size_t>(size.batch.tokens) * strides_[layer]);
    stream_.copy(ids.data(), ids_of(layer), ids.size() * sizeof(std::int32_t));
    stream_.synchronize();
    std::erase_if(ids, [&](int id) { return id >= moe->router().experts(); });
    experts += static_cast<double>(std::set(ids.begin(), ids.end()).size());
    ++routers;
  }
  phase.head += seconds(Stage::kMixer, layers);
  phase.tokens += size.batch.tokens;
  phase.distinct_experts += (experts / std::max(routers, 1) - phase.distinct_experts) /
                            static_cast<double>(++phase.steps);
}

ModelRunner::Scratch::Scratch(void* buffer, const nn::Decoder& decoder, const Step::Size& largest,
                              const Options& options)
    : max_length(static_cast<int>(std::min<std::int64_t>(std::int64_t{largest.pages} * kPageTokens,
                                                         decoder.spec().context_length))) {
  Arena arena(buffer);
  for (const RopeSpec& rope : decoder.spec().ropes)
    cos_sin.push_back(arena.take<RopeAppend::CosSin>(max_length * std::ssize(rope.frequencies)));
  step = arena.take<std::byte>(static_cast<std::int64_t>(Step(nullptr, largest).bytes));
  logits = arena.take<float>(std::int64_t{largest.batch.logit_count} * decoder.spec().vocab_size);
  workspace = arena.take<std::byte>(0);
  bytes =
      arena.used() + decoder.workspace_bytes(decoder.begin_pass(largest.batch, nullptr, options));
}

ModelRunner::ModelRunner(const nn::Decoder& decoder, const GenerationConfig& defaults, int pages,
                         int sequences, const Options& options)
    : decoder_(decoder),
      options_(options),
      largest_(largest_step(decoder, defaults, pages, sequences)),
      scratch_(nullptr, decoder, largest_, options) {
  const Device device = decoder.device();
  nn::check_room(
      fmt::format("a cache of {} tokens and its scratch memory", std::int64_t{pages} * kPageTokens),
      cache_bytes() + scratch_bytes(), device);
  scratch_memory_ = allocate(device, scratch_bytes());
  scratch_ = Scratch(scratch_memory_.get(), decoder, largest_, options);
  cache_ = allocate(device, cache_bytes());
  stream_ = backend_for(device).make_stream();
  host_step_ = stream_->allocate_pinned(Step(nullptr, largest_).bytes);
  sampled_ = stream_->allocate_pinned(sequences * sizeof(int));
  if (options.profile) profiler_.emplace(decoder, *stream_, step_tokens());
}

std::size_t ModelRunner::total_bytes(const nn::Decoder& decoder, const GenerationConfig& defaults,
                                     int pages, int sequences, const Options& options) {
  return pages * decoder.page_bytes() +
         Scratch(nullptr, decoder, largest_step(decoder, defaults, pages, sequences), options)
             .bytes;
}

/// The tables grow with the longest sequence, so that a long context costs nothing until it is
/// used.
void ModelRunner::extend_cos_sin(std::span<const Chunk> chunks) {
  constexpr int kPositionsAtOnce = 256;
  int needed = 0;
  for (const Chunk& chunk : chunks)
    needed = std::max(needed, chunk.position + static_cast<int>(chunk.ids.size()));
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

void ModelRunner::enqueue(const Step& step) {
  nn::Forward pass = decoder_.begin_pass(step.batch, stream_->handle(), options_);
  pass.context.workspace = scratch_.workspace;
  pass.cos_sin = scratch_.cos_sin;
  pass.observer = profiler_ ? &*profiler_ : nullptr;
  decoder_.forward(pass, static_cast<std::byte*>(cache_.get()), largest_.pages, scratch_.logits);

  const int rows = step.batch.logit_count;
  const int vocabulary = decoder_.spec().vocab_size;
  if (step.size.penalized > 0)
    pass.backend.run(
        Penalties{rows, vocabulary, scratch_.logits, step.penalties, step.batch.page_tables},
        pass.context);
  if (rows > 0)
    pass.backend.run(
        Sample{rows, vocabulary, scratch_.logits, step.sampling, static_cast<int*>(sampled_.get())},
        pass.context);
  if (profiler_) profiler_->end();
}

std::span<const int> ModelRunner::run(std::span<const Chunk> chunks) {
  extend_cos_sin(chunks);
  const Step::Size size = Step::Size::of(chunks);
  const Step step(scratch_.step, size);
  Step(host_step_.get(), size).fill(chunks);
  stream_->copy(scratch_.step, host_step_.get(), step.bytes);
  if (size.is_decoding()) {
    Stream::Work& replay = graphs_[{size.batch.tokens, size.penalized > 0}];
    if (!replay) replay = stream_->capture([this, step] { enqueue(step); });
    replay();
  } else {
    enqueue(step);
  }
  // Planning is pure, so these are also the plans that a graph holds.
  if (options_.trace) decoder_.trace(size.batch.tokens, options_);
  stream_->synchronize();
  if (profiler_) profiler_->collect(size, profile_);
  return {static_cast<const int*>(sampled_.get()),
          static_cast<std::size_t>(size.batch.logit_count)};
}

std::vector<float> ModelRunner::logits() {
  std::vector<float> logits(decoder_.spec().vocab_size);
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
