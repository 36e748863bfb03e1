#pragma once

// What one pass through a model is about, as arrays that its operators read.

#include <cstddef>
#include <optional>
#include <span>

#include "backend/attention.h"
#include "backend/drawing.h"
#include "backend/penalties.h"

namespace switchglu::model {

/// What is done to a sequence's logits before a token is drawn from them.
struct Penalty {
  float repetition_penalty = 1;
  std::span<const int> repeated = {};  ///< distinct tokens
  std::span<const int> suppressed = {};
};

/// The next tokens of one sequence.
struct Piece {
  std::span<const int> ids;
  int position = 0;            ///< of the first; the cache has all before it
  std::span<const int> pages;  ///< the sequence's, with room for these
  std::optional<Draw> draw;    ///< of the token after them
  Penalty penalty = {};        ///< of that draw
};

struct StepSize {
  int tokens = 0;
  int stretches = 0;
  int singles = 0;  ///< pieces of one token, before any longer one
  int draws = 0;
  int pages = 0;
  int penalized = 0;  ///< tokens, of all the draws together

  static StepSize of(std::span<const Piece> pieces);
  [[nodiscard]] bool is_decoding() const { return singles == tokens && draws == tokens; }
};

/// Over a buffer on the host or the device. The lengths of the lists move no array, so that one
/// CUDA graph serves all steps that decode as many sequences.
struct Step {
  Step(void* buffer, const StepSize& size);

  /// On the host.
  void fill(std::span<const Piece> pieces) const;

  StepSize size;
  int* ids;
  Rotation::Token* tokens;
  Stretch* stretches;
  int* drawing_rows;  ///< among the tokens
  Draw* draws;
  Penalties::Row* penalties;  ///< one for each draw, if any token is penalized
  int* lists;  ///< the pages of each piece, and then the penalized tokens of each draw
  std::size_t bytes;
};

}  // namespace switchglu::model
