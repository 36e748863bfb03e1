#include "engine/runner.h"

#include <algorithm>
#include <set>

#include "core/arena.h"
#include "core/refuse.h"

namespace switchglu::engine {

namespace {

int event_of(nn::Observer::Stage stage, int layer) { return 3 * layer + static_cast<int>(stage); }

/// Prefill is chunked, in chunks that are long enough to keep the experts' arithmetic busy.
int step_tokens_for(const nn::Decoder& decoder, int pages, int sequences) {
  const int chunk = decoder.device() == Device::cpu() ? 512 : 4096;
  return std::max(std::min(chunk / kPageTokens, pages) * kPageTokens, sequences);
}

bool slides(const nn::Decoder& decoder) { return decoder.spec().window < kMaxContext; }

Step::Size largest_step(const nn::Decoder& decoder, const GenerationConfig& config, int pages,
                        int sequences, int scored = 0) {
  const int tokens = step_tokens_for(decoder, pages, sequences);
  // A sequence's repeated tokens are distinct, and all of them have a place in the cache.
  const std::int64_t repeated = std::min(std::int64_t{pages} * kPageTokens,
                                         std::int64_t{sequences} * decoder.spec().vocab_size);
  const std::int64_t suppressed = std::ssize(config.suppress_tokens) +
                                  std::ssize(config.begin_suppress_tokens) +
                                  std::ssize(config.eos_ids);
  return {{.tokens = tokens,
           .sequences = sequences,
           .tile_count = tokens / kPageTokens + sequences,
           .logit_count = std::max(sequences, std::min(scored, tokens))},
          sequences,
          slides(decoder) ? 2 * pages : pages,
          static_cast<int>(repeated + sequences * suppressed)};
}

}  // namespace

Step::Size Step::Size::of(std::span<const Chunk> chunks) {
  Size size;
  for (const Chunk& chunk : chunks) {
    const int count = chunk.count();
    ++size.batch.sequences;
    if (count == 1 && size.batch.decode_tokens == size.batch.tokens) ++size.batch.decode_tokens;
    size.batch.tokens += count;
    size.batch.tile_count += ceil_div(count, kPageTokens);
    size.samples += chunk.sampling ? 1 : 0;
    size.batch.logit_count += chunk.sampling ? 1 : chunk.scored;
    size.pages +=
        static_cast<int>(chunk.allocation->pages.size() + chunk.allocation->window_pages.size());
    size.penalized +=
        static_cast<int>(chunk.penalty.repeated.size() + chunk.penalty.suppressed.size());
  }
  return size;
}

Step::Step(void* buffer, const Size& step_size, const nn::Decoder& decoder)
    : size(step_size), batch(step_size.batch) {
  Arena arena(buffer);
  batch.ids = arena.take<int>(batch.tokens);
  batch.segment_list = arena.take<Segment>(batch.sequences);
  batch.token_segments = arena.take<int>(batch.tokens);
  const auto take_paging = [&] {
    return nn::Paging{arena.take<RopeAppend::Token>(batch.tokens),
                      arena.take<QueryTile>(batch.tile_count)};
  };
  batch.full = take_paging();
  if (slides(decoder)) batch.windowed = take_paging();
  batch.ngrams =
      arena.take<std::byte>(batch.tokens * static_cast<std::int64_t>(decoder.ngram_bytes()));
  batch.logit_rows = arena.take<int>(batch.logit_count);
  sampling = arena.take<SamplingParams>(batch.logit_count);
  penalties = arena.take<Penalties::Row>(size.penalized > 0 ? batch.logit_count : 0);
  batch.page_tables = arena.take<int>(std::int64_t{size.pages} + size.penalized);
  bytes = arena.used();
}

void Step::fill(std::span<const Chunk> chunks, const nn::Decoder& decoder) const {
  int token = 0;
  int tile = 0;
  int row = 0;
  int page = 0;
  int penalized = size.pages;
  for (int number = 0; const Chunk& chunk : chunks) {
    const Segment segment{token, chunk.count(), chunk.position, chunk.allocation->slot, page};
    const auto add_paging = [&](const nn::Paging& paging, std::span<const int> pages) {
      for (int i = 0; i < segment.count && !pages.empty(); ++i) {
        const int position = segment.position + i;
        paging.positions[token + i] = {position, pages[position / kPageTokens]};
        if (i % kPageTokens == 0) {
          paging.tiles[tile + i / kPageTokens] = {
              token + i, std::min(segment.count - i, kPageTokens), position, page};
        }
      }
      for (const int each : pages) batch.page_tables[page++] = each;
    };
    add_paging(batch.full, chunk.allocation->pages);
    add_paging(batch.windowed, chunk.allocation->window_pages);
    std::ranges::copy(chunk.ids.subspan(chunk.position), batch.ids + token);
    std::fill_n(batch.token_segments + token, segment.count, number);
    batch.segment_list[number++] = segment;
    decoder.look_up_ngrams(batch, segment, chunk.ids);
    token += segment.count;
    tile += ceil_div(segment.count, kPageTokens);

    const std::optional<SamplingParams> params = chunk.sampling;
    if (!params) {
      for (int back = chunk.scored; back > 0; --back) batch.logit_rows[row++] = token - back;
      continue;
    }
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
    const std::optional<nn::Moe>& moe = decoder_.layers()[layer].feed_forward.moe();
    if (!moe) continue;
    std::vector<std::int32_t> ids(static_cast<std::size_t>(size.batch.tokens) * strides_[layer]);
    stream_.copy(ids.data(), ids_of(layer), ids.size() * sizeof(std::int32_t));
    stream_.synchronize();
    std::erase_if(ids, [routed = moe->router().experts()](int id) { return id >= routed; });
    experts += static_cast<double>(std::set(ids.begin(), ids.end()).size());
    ++routers;
  }
  phase.head += seconds(Stage::kMixer, layers);
  phase.tokens += size.batch.tokens;
  phase.distinct_experts += (experts / std::max(routers, 1) - phase.distinct_experts) /
                            static_cast<double>(++phase.steps);
}

ModelRunner::Scratch::Scratch(void* buffer, const nn::Decoder& decoder, const Step::Size& largest,
                              const nn::CacheShape& cache, const Options& options) {
  Arena arena(buffer);
  for (const RopeSpec& rope : decoder.spec().ropes) {
    const auto pairs = static_cast<int>(rope.frequencies.size());
    cos_sin.push_back(arena.take<Rotary::CosSin>(std::int64_t{cache.max_length} * pairs));
    ropes.push_back({cos_sin.back(), pairs, rope.distance});
  }
  step = arena.take<std::byte>(static_cast<std::int64_t>(Step(nullptr, largest, decoder).bytes));
  logits = arena.take<float>(std::int64_t{largest.batch.logit_count} * decoder.spec().vocab_size);
  workspace = arena.take<std::byte>(0);
  bytes = arena.used() +
          decoder.workspace_bytes(decoder.begin_pass(largest.batch, cache, nullptr, options));
}

ModelRunner::ModelRunner(const nn::Decoder& decoder, const GenerationConfig& defaults, int pages,
                         int sequences, const Options& options, int scored)
    : decoder_(decoder),
      options_(options),
      largest_(largest_step(decoder, defaults, pages, sequences, scored)),
      shape_(cache_shape(decoder, pages, sequences)),
      scratch_(nullptr, decoder, largest_, shape_, options) {
  const Device device = decoder.device();
  nn::check_room(fmt::format("a cache of {} tokens {}and its scratch memory",
                             std::int64_t{pages} * kPageTokens,
                             sequences > 1 ? fmt::format("for {} sequences ", sequences) : ""),
                 cache_bytes() + scratch_bytes(), device);
  scratch_memory_ = allocate(device, scratch_bytes());
  scratch_ = Scratch(scratch_memory_.get(), decoder, largest_, shape_, options);
  cache_ = allocate(device, cache_bytes());
  stream_ = backend_for(device).make_stream();
  host_step_ = stream_->allocate_pinned(Step(nullptr, largest_, decoder).bytes);
  sampled_ = stream_->allocate_pinned(sequences * sizeof(int));
  if (options.profile) profiler_.emplace(decoder, *stream_, step_tokens());
}

nn::CacheShape ModelRunner::cache_shape(const nn::Decoder& decoder, int pages, int sequences) {
  return engine::cache_shape(decoder.spec(), pages, sequences,
                             step_tokens_for(decoder, pages, sequences));
}

std::size_t ModelRunner::total_bytes(const nn::Decoder& decoder, const GenerationConfig& defaults,
                                     int pages, int sequences, const Options& options) {
  const nn::CacheShape shape = cache_shape(decoder, pages, sequences);
  return decoder.cache_bytes(shape) + Scratch(nullptr, decoder,
                                              largest_step(decoder, defaults, pages, sequences),
                                              shape, options)
                                          .bytes;
}

/// The tables grow with the longest sequence, so that a long context costs nothing until it is
/// used.
void ModelRunner::extend_cos_sin(std::span<const Chunk> chunks) {
  constexpr int kPositionsAtOnce = 256;
  int needed = 0;
  for (const Chunk& chunk : chunks) needed = std::max(needed, static_cast<int>(chunk.ids.size()));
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
  nn::Forward pass = decoder_.begin_pass(step.batch, shape_, stream_->handle(), options_);
  pass.context.workspace = scratch_.workspace;
  pass.ropes = scratch_.ropes;
  pass.observer = profiler_ ? &*profiler_ : nullptr;
  decoder_.forward(pass, cache_.get(), scratch_.logits);

  const int rows = step.size.samples;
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
  const Step step(scratch_.step, size, decoder_);
  Step(host_step_.get(), size, decoder_).fill(chunks, decoder_);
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
  return {static_cast<const int*>(sampled_.get()), static_cast<std::size_t>(size.samples)};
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
