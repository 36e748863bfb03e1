#include "engine/loaded_model.h"

#include <algorithm>
#include <utility>

#include "core/refuse.h"

namespace switchglu::engine {

namespace {

nn::MemoryBudget budget_for(const nn::Loader& loader, const ModelOptions& options) {
  // A GPU rounds each of a layer's few buffers up to 2 MiB.
  const std::size_t slack = options.device == Device::cpu() ? 0 : loader.spec().layers.size() << 22;
  return nn::MemoryBudget(options.device, options.gpu_memory, slack);
}

}  // namespace

Placement place_weights(const nn::Loader& loader, const ModelOptions& options) {
  const bool is_forced = Options::from_environment().expert_cache.has_value();
  const bool is_gpu = options.device != Device::cpu();
  if (options.gpu_memory && !is_gpu && !is_forced)
    refuse("gpu_memory is given, but the model is to run on the CPU");

  const nn::MemoryBudget memory = budget_for(loader, options);
  const auto [all, experts] = loader.estimate_bytes();
  // A model that only just fitted would have no room for a KV cache and a step's activations.
  const std::size_t reserve = std::min(std::size_t{1} << 30, experts / 8);
  const std::size_t free = memory.free_bytes();
  const std::size_t on_host = is_forced || (is_gpu && all + reserve > free) ? experts : 0;
  // Prompts pass through room for two layers of experts.
  const auto layers = std::ranges::count_if(loader.spec().layers, [](const LayerSpec& layer) {
    return !std::holds_alternative<MlpSpec>(layer.feed_forward);
  });
  const std::size_t on_device = all - on_host + 2 * on_host / std::max<std::size_t>(layers, 1);
  memory.check(on_host > 0 ? "the model's weights, with only two layers of its experts,"
                           : "the model's weights",
               on_device);
  nn::MemoryBudget(Device::cpu()).check("the experts that do not fit on the GPU", on_host);
  return {on_device, on_host, free - std::min(on_device, free)};
}

LoadedModel::LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const ModelOptions& options)
    : LoadedModel(checkpoint, nn::Loader(*checkpoint, options), options) {}

LoadedModel::LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const nn::Loader& loader,
                         const ModelOptions& options)
    : defaults_(*checkpoint, loader.spec()),
      memory_(budget_for(loader, options)),
      max_cached_share_(
          static_cast<double>(Options::from_environment().expert_cache.value_or(100)) / 100),
      decoder_(loader, options, place_weights(loader, options).host_bytes > 0),
      weights_taken_(memory_.count(decoder_.weight_bytes())) {
  std::optional<nn::Loader> head = loader.mtp_head();
  if (!head) return;
  has_mtp_head_ = true;
  if (checkpoint->has_files()) {
    checkpoint->keep_only(head->mtp_module());
    unread_head_.emplace(UnreadHead{checkpoint, std::move(*head)});
  } else {
    mtp_head_.emplace(load_mtp_head(*head));
  }
}

nn::Decoder LoadedModel::load_mtp_head(const nn::Loader& loader) const {
  std::shared_ptr<void> taken = memory_.take("the model's MTP head", loader.estimate_bytes().all);
  nn::Decoder head(loader, decoder_);
  mtp_head_taken_ = std::move(taken);
  return head;
}

const nn::Decoder* LoadedModel::mtp_head() const {
  const std::scoped_lock lock(mutex_);
  if (unread_head_) {
    const UnreadHead& head = *unread_head_;
    try {
      mtp_head_.emplace(
          head.checkpoint->read_consistently([&] { return load_mtp_head(head.loader); }));
    } catch (const InvalidInput& refusal) {
      refuse("the MTP head cannot be loaded: {}. SWITCHGLU_MTP=0 drafts by prompt lookup instead",
             refusal.what());
    }
    unread_head_.reset();
  }
  return mtp_head_ ? &*mtp_head_ : nullptr;
}

}  // namespace switchglu::engine
