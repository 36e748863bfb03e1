#pragma once

// Drafts from an MTP head. Its position p takes the model's hidden state at p and the token at
// p + 1, and predicts the token at p + 2. So after each of the model's steps it first *catches up*
// on the tokens that the step has kept, of which the last gives the draft's first token. Each
// further token takes another pass, on the head's own hidden state:
//
//     hidden state   model's   model's   model's  |  head's    head's
//     token          accepted  accepted  sampled  |  draft 1   draft 2
//     predicts                           draft 1  |  draft 2   draft 3
//
// The head samples with the noise that the model will have at the same position, so the two agree
// about as often as their distributions overlap, at any temperature.

#include <vector>

#include "engine/runner.h"
#include "engine/sequence.h"

namespace switchglu::engine {

/// What the head has to do for a sequence that the model's last step has advanced.
struct MtpTask {
  Sequence* sequence;
  int position;    ///< of the sequence's first token in that step
  int hidden_row;  ///< of that token in the step
  int drafts;      ///< to make, for which the sequence has the pages
};

/// Sets each sequence's draft.
void draft_with_mtp_head(ModelRunner& runner, std::vector<MtpTask> tasks);

}  // namespace switchglu::engine
