#pragma once

// One request, from its submission to its last token.

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/drafter.h"
#include "engine/prefix_cache.h"
#include "engine/step.h"
#include "switchglu/batcher.h"

namespace switchglu::engine {

/// What a sequence's next step may verify.
struct Draft {
  std::vector<int> tokens = {};
  std::vector<std::uint32_t> masks = {};  ///< for the token after each, unless there are none
  /// The MTP head ran this many passes for it, including any whose tokens a grammar then refused.
  int head_passes = 0;

  // The rest lasts for that step, during which the sequence's ids end with the tokens.
  std::vector<SamplingState> sampling = {};  ///< after each
  std::vector<int> slots = {};               ///< of any recurrent state after each

  [[nodiscard]] int in_step() const { return static_cast<int>(sampling.size()); }
};

struct Sequence {
  Batcher::Id id = 0;
  std::vector<int> ids;  ///< the prompt, and the new tokens so far
  int prompt_length = 0;
  int max_length = 0;
  SamplingState sampling;
  std::span<const int> eos_ids;
  std::optional<std::string> salt;
  int top = LogProbs::kUnwanted;
  /// The prompt's next position to be scored. It is the last one if there is nothing to score.
  int unscored = 0;

  bool is_cancelled = false;
  bool is_ahead = false;  ///< whether the forward pass of its last id has started, beyond `cached`
  Batcher::Finish finish = Batcher::Finish::kNotYet;
  int times_passed = 0;  ///< by later ones, while it waited for pages
  int cached = 0;        ///< of the ids
  Allocation allocation = {};
  std::set<int> snapshots = {};   ///< the lengths at which it is to leave one
  Batcher::Details details = {};  ///< for its next token
  DraftAccount account = {};
  /// Whether it has a draft, or would have had one after its last step. No step then runs ahead.
  bool wants_draft = false;
  Draft draft = {};

  [[nodiscard]] int length() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] int remaining() const { return length() - cached; }
  [[nodiscard]] int lacking_pages() const { return allocation.lacking_pages(length()); }
  [[nodiscard]] bool is_scoring() const { return unscored < prompt_length - 1; }
  [[nodiscard]] Prefix first(int count) const { return {std::span(ids).first(count), salt}; }
  /// Returns the tokens whose logits are not needed, and which the cache may therefore give.
  [[nodiscard]] Prefix reusable() const { return first(is_scoring() ? unscored : length() - 1); }
};

}  // namespace switchglu::engine
