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

Options without_trace(Options options) {
  options.trace = false;
  return options;
}

}  // namespace

Decoder::Parts::Parts(const Decoder& decoder, void* buffer) {
  const Network& network = *decoder.network_;
  Arena arena(buffer);
  turns = arena.take<Rotation::Turn>(std::int64_t{decoder.max_length_} *
                                     network.architecture.heads.size / 2);
  step = arena.take<std::byte>(static_cast<std::int64_t>(Step(nullptr, decoder.most_).bytes));
  activations = arena.take<std::byte>(0);
  bytes = arena.used() + Activations(nullptr, network, decoder.most_, decoder.options_).bytes;
}

Decoder::Decoder(std::shared_ptr<const Network> network, int pages, int sequences,
                 const Options& options)
    : network_(std::move(network)),
      options_(without_trace(options)),
      traces_(options.trace),
      max_length_(static_cast<int>(std::min<std::int64_t>(std::int64_t{pages} * kPageTokens,
                                                          network_->architecture.context))),
      most_(largest_step(*network_, pages, sequences)),
      scratch_([&] {
        check_room(fmt::format("a cache of {} tokens and its scratch memory",
                               std::int64_t{pages} * kPageTokens),
                   cache_bytes() + scratch_bytes(), network_->device);
        return allocate(network_->device, scratch_bytes());
      }()),
      cache_(allocate(network_->device, cache_bytes())),
      parts_(*this, scratch_.get()),
      arrays_(parts_.activations, *network_, most_, options_),
      stream_(backend_for(network_->device).make_stream()),
      host_step_(stream_->allocate_on_host(Step(nullptr, most_).bytes)),
      drawn_(stream_->allocate_on_host(sequences * sizeof(int))),
      profiler_(*network_, *stream_, most_.tokens, options.profile) {
  const std::vector<Rotation::Turn> turns = network_->architecture.rope.turns(max_length_);
  stream_->copy(parts_.turns, turns.data(), std::span(turns).size_bytes());
  stream_->wait();
}

std::size_t Decoder::page_bytes(const Network& network) {
  return network.layers.size() * Cache{network.architecture.heads, network.dtype}.page_bytes();
}

std::size_t Decoder::scratch_bytes() const { return Parts(*this, nullptr).bytes; }

std::span<const int> Decoder::run(std::span<const Piece> pieces) {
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
