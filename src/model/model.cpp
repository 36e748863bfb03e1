#include "switchglu/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "core/arithmetic.h"
#include "model/decoder.h"
#include "switchglu/batcher.h"

namespace switchglu {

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
  model::check_prompt(prompt, vocab_size(), context_length());
  const auto length = static_cast<int>(prompt.size());
  std::vector<int> pages(ceil_div(length, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  model::Decoder decoder(state_, static_cast<int>(pages.size()), 1, options);
  for (int first = 0; first < length; first += decoder.step_tokens()) {
    const int count = std::min(length - first, decoder.step_tokens());
    const model::Piece piece{prompt.subspan(first, count), first, pages,
                             first + count == length ? std::optional(Draw{}) : std::nullopt};
    decoder.run({&piece, 1});
  }
  return decoder.logits();
}

std::vector<Plan> Model::plan(std::int64_t tokens, const Options& options) const {
  std::vector<Plan> plans(state_->layers.size());
  std::ranges::transform(state_->layers, plans.begin(), [&](const model::Layer& layer) {
    return layer.block.plan(tokens, dtype(), options);
  });
  return plans;
}

std::string_view Model::family() const { return state_->architecture.family; }
int Model::vocab_size() const { return state_->architecture.vocabulary; }
int Model::context_length() const { return state_->architecture.context; }
std::vector<int> Model::eos_ids() const { return state_->defaults.eos_ids; }
std::vector<std::string> Model::ignored_settings() const { return state_->defaults.ignored; }
Device Model::device() const { return state_->device; }
DType Model::dtype() const { return state_->dtype; }
std::size_t Model::weight_bytes() const { return state_->weight_bytes(); }
std::size_t Model::token_bytes() const { return state_->token_bytes(); }

}  // namespace switchglu
