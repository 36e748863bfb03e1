#include "engine/loaded_model.h"

#include <utility>

#include "core/refuse.h"

namespace switchglu::engine {

LoadedModel::LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const ModelOptions& options)
    : LoadedModel(checkpoint, nn::Loader(*checkpoint, options), options) {}

LoadedModel::LoadedModel(const std::shared_ptr<Checkpoint>& checkpoint, const nn::Loader& loader,
                         const ModelOptions& options)
    : defaults_(*checkpoint, loader.spec()), decoder_(loader, options) {
  std::optional<nn::Loader> head = loader.mtp_head();
  if (!head) return;
  has_mtp_head_ = true;
  if (checkpoint->has_files()) {
    checkpoint->keep_only(head->mtp_module());
    unread_head_.emplace(UnreadHead{checkpoint, std::move(*head)});
  } else {
    mtp_head_.emplace(*head, decoder_);
  }
}

const nn::Decoder* LoadedModel::mtp_head() const {
  const std::scoped_lock lock(mutex_);
  if (unread_head_) {
    const UnreadHead& head = *unread_head_;
    try {
      mtp_head_.emplace(
          head.checkpoint->read_consistently([&] { return nn::Decoder(head.loader, decoder_); }));
    } catch (const InvalidInput& refusal) {
      refuse("the MTP head cannot be loaded: {}. SWITCHGLU_MTP=0 drafts by prompt lookup instead",
             refusal.what());
    }
    unread_head_.reset();
  }
  return mtp_head_ ? &*mtp_head_ : nullptr;
}

}  // namespace switchglu::engine
