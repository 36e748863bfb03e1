#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "core/refuse.h"
#include "layer/execute.h"

namespace switchglu::model {
namespace {

/// Prompts go in chunks that are long enough to keep the experts' arithmetic busy.
StepSize largest_step(const Network& network, int pages, int sequences) {
  const int chunk = network.device == Device::cpu() ? 512 : 4096;
  const int tokens = std::max(std::min(chunk / kPageTokens, pages) * kPageTokens, sequences);
  // A sequence's repeated tokens are distinct, and all of them have a place in the cache.
  const std::int64_t repeated = std::min(std::int64_t{pages} * kPageTokens,
                                         std::int64_t{sequences} * network.architecture.vocabulary);
  const GenerationConfig& config = network.defaults;
  const std::int64_t suppressed = std::ssize(config.suppress_tokens) +
                                  std::ssize(config.begin_suppress_tokens) +
                                  std::ssize(config.eos_ids);
  return {.tokens = tokens,
          .stretches = tokens / kPageTokens + sequences,
          .draws = sequences,
          .pages = pages,
          .penalized = static_cast<int>(repeated + sequences * suppressed)};
}

int length_of(const Network& network, int pages) {
  return static_cast<int>(
      std::min<std::int64_t>(std::int64_t{pages} * kPageTokens, network.architecture.context));
}

Options without_trace(Options options) {
  options.trace = false;
  return options;
}

}  // namespace

Decoder::Parts::Parts(void* buffer, const Network& network, const StepSize& most,
                      const Options& options) {
  Arena arena(buffer);
  turns = arena.take<Rotation::Turn>(std::int64_t{length_of(network, most.pages)} *
                                     network.architecture.heads.size / 2);
  step = arena.take<std::byte>(static_cast<std::int64_t>(Step(nullptr, most).bytes));
  activations = arena.take<std::byte>(0);
  bytes = arena.used() + Activations(nullptr, network, most, options).bytes;
}

Decoder::Decoder(std::shared_ptr<const Network> network, int pages, int sequences,
                 const Options& options)
    : network_(std::move(network)),
      options_(without_trace(options)),
      traces_(options.trace),
      max_length_(length_of(*network_, pages)),
      most_(largest_step(*network_, pages, sequences)),
      scratch_([&] {
        check_room(fmt::format("a cache of {} tokens and its scratch memory",
                               std::int64_t{pages} * kPageTokens),
                   cache_bytes() + scratch_bytes(), network_->device);
        return allocate(network_->device, scratch_bytes());
      }()),
      cache_(allocate(network_->device, cache_bytes())),
      parts_(scratch_.get(), *network_, most_, options_),
      arrays_(parts_.activations, *network_, most_, options_),
      stream_(backend_for(network_->device).make_stream()),
      host_step_(stream_->allocate_on_host(Step(nullptr, most_).bytes)),
      drawn_(stream_->allocate_on_host(sequences * sizeof(int))),
      profiler_(*network_, *stream_, most_.tokens, options.profile) {}

std::size_t Decoder::page_bytes(const Network& network) {
  return network.layers.size() * Cache{network.architecture.heads, network.dtype}.page_bytes();
}

std::size_t Decoder::scratch_bytes() const {
  return Parts(nullptr, *network_, most_, options_).bytes;
}

std::size_t Decoder::total_bytes(const Network& network, int pages, int sequences,
                                 const Options& options) {
  return pages * page_bytes(network) +
         Parts(nullptr, network, largest_step(network, pages, sequences), options).bytes;
}

/// The table grows with the longest sequence, so that a long context costs nothing until it is
/// used.
void Decoder::extend_rope_table(std::span<const Piece> pieces) {
  constexpr int kPositionsAtOnce = 256;
  int needed = 0;
  for (const Piece& piece : pieces) {
    needed = std::max(needed, piece.position + static_cast<int>(piece.ids.size()));
  }
  if (needed <= rope_positions_) return;
  const int end = std::min(round_up(needed, kPositionsAtOnce), max_length_);
  const Rope& rope = network_->architecture.rope;
  const std::vector<Rotation::Turn> turns = rope.turns(rope_positions_, end - rope_positions_);
  stream_->copy(parts_.turns + rope_positions_ * rope.frequencies.size(), turns.data(),
                std::span(turns).size_bytes());
  stream_->wait();
  rope_positions_ = end;
}

std::span<const int> Decoder::run(std::span<const Piece> pieces) {
  extend_rope_table(pieces);
  const StepSize size = StepSize::of(pieces);
  const Step on_host(host_step_.get(), size);
  on_host.fill(pieces);
  const Pass pass{.network = *network_,
                  .options = options_,
                  .arrays = arrays_,
                  .cache = static_cast<std::byte*>(cache_.get()),
                  .layer_cache_bytes = cache_bytes() / network_->layers.size(),
                  .turns = parts_.turns,
                  .step = {parts_.step, size},
                  .drawn = static_cast<int*>(drawn_.get()),
                  .stream = *stream_,
                  .profiler = profiler_};
  stream_->copy(parts_.step, host_step_.get(), on_host.bytes);
  if (size.is_decoding()) {
    Stream::Work& replay = recordings_[{size.tokens, size.penalized > 0}];
    if (!replay) replay = stream_->record([pass] { pass.run(); });
    replay();
  } else {
    pass.run();
  }
  if (traces_) trace(size.tokens);
  stream_->wait();
  profiler_.collect(size);
  return {pass.drawn, static_cast<std::size_t>(size.draws)};
}

std::vector<float> Decoder::logits() {
  std::vector<float> logits(network_->architecture.vocabulary);
  stream_->copy(logits.data(), arrays_.logits, std::span(logits).size_bytes());
  stream_->wait();
  return logits;
}

/// Planning is pure, so these are also the plans that a recording holds.
void Decoder::trace(int tokens) const {
  for (const Layer& layer : network_->layers) {
    const Block& block = layer.block;
    switchglu::trace(block.experts().request(tokens, block.slots(), network_->dtype, options_),
                     block.plan(tokens, network_->dtype, options_));
  }
}

void check_prompt(std::span<const int> prompt, int vocabulary, int most) {
  if (prompt.empty()) refuse("the prompt is empty: expected at least one token");
  if (std::ssize(prompt) > most) {
    refuse("the prompt has {} tokens, but there is room for at most {}", prompt.size(), most);
  }
  const auto stranger =
      std::ranges::find_if(prompt, [&](int id) { return id < 0 || id >= vocabulary; });
  if (stranger != prompt.end()) {
    refuse("the prompt has the id {} at position {}: expected 0 to {}", *stranger,
           stranger - prompt.begin(), vocabulary - 1);
  }
}

}  // namespace switchglu::model
