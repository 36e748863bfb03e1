#pragma once

// Drafts for speculative decoding, by prompt lookup: where the last tokens have occurred before,
// what followed them then is the draft.
//
// A step verifies a draft by sampling at each of its positions as plain decoding would, with the
// same noise. It keeps the samples up to the first that differs from the draft, so a draft changes
// only how soon a token comes.

#include <span>
#include <vector>

namespace switchglu::engine {

/// One sequence's drafts. It backs off by an account of the time that they have saved and lost,
/// counted in the time of one plain token. The account follows a model and no clock, so that the
/// same requests get the same steps on every run.
class Drafter {
 public:
  /// Returns at most `most` tokens to follow `ids`, while `decoding` sequences share the steps.
  [[nodiscard]] std::vector<int> propose(std::span<const int> ids, int most, int decoding) const;
  /// Books a step that ran `further` tokens beyond the plain one, and gained `accepted` by that.
  void record(int further, int accepted, int decoding);

 private:
  float credit_ = 2;
};

}  // namespace switchglu::engine
