#pragma once

// How many tokens a sequence drafts for speculative decoding, and drafts by prompt lookup.
//
// A step verifies a draft by sampling at each of its positions as plain decoding would, with the
// same noise. It keeps the samples up to the first that differs from the draft, so a draft changes
// only how soon a token comes.

#include <span>
#include <vector>

#include "engine/runner.h"

namespace switchglu::engine {

/// What drafts cost, in the time that plain decoding takes for a token. It is a model and reads no
/// clock, so that the same requests get the same steps on every run.
struct DraftCost {
  /// `decoding` sequences share the step.
  DraftCost(const ModelRunner& runner, int decoding);

  float token;      ///< to draft one and verify it
  float pause;      ///< to keep a step from running ahead, so that the host can make a draft
  float allowance;  ///< what rejected drafts may cost, for each step
};

/// One sequence's account of the time that its drafts have saved and lost, by which it backs off.
class DraftAccount {
 public:
  /// Returns how many tokens it can afford to have rejected, or 0 where no draft could gain.
  [[nodiscard]] int affordable(const DraftCost& cost) const;
  /// Returns the length, from 1 to `most`, that its recent acceptance rate makes the quickest.
  [[nodiscard]] int best_length(int most, const DraftCost& cost) const;
  /// Books a step, whose draft may have been empty.
  void record(int drafted, int accepted, const DraftCost& cost);
  /// Books a step that has not run ahead for the sake of this sequence's draft.
  void record_pause(const DraftCost& cost) { credit_ -= cost.pause; }

 private:
  float credit_ = 2;
  /// The acceptance rate is the ratio of these two decaying counts. A draft's tokens count as tried
  /// up to and including the first rejected one.
  float accepted_ = 4, tried_ = 5;
};

/// Returns what followed the last tokens of `ids` where they occurred before, up to `most` tokens.
std::vector<int> look_up_draft(std::span<const int> ids, int most);

}  // namespace switchglu::engine
