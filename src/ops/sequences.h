#pragma once

// The tokens of a step, as a model's operators see them.

#include <cstdint>

#include "core/floats.h"

namespace switchglu {

/// A row for each token, which may be some of a wider array's columns.
struct Strided {
  const void* data = nullptr;
  int stride = 0;  ///< in elements

  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE const X* row(std::int64_t token) const {
    return static_cast<const X*>(data) + token * stride;
  }
};

/// One sequence's successive tokens in a step.
struct Segment {
  int first;  ///< among the step's tokens
  int count;
  int position;  ///< of the first in its sequence; at 0, its slot holds nothing yet
  int slot;      ///< of its recurrent state
  int page_table;
};

struct Segments {
  int count = 0;
  int tokens = 0;
  int decode_tokens = 0;  ///< how many of the first segments are known to have one token
  const Segment* list = nullptr;
  const int* of_token = nullptr;  ///< an index into the list
  /// In a step that verifies drafts, the slot that gets the recurrent state after each token. A
  /// segment's first token has the segment's own slot, and each drafted token a spare one.
  const int* draft_slots = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE const Segment& at(int token) const {
    return list[of_token[token]];
  }
  /// Returns the slot of the state after token number `index` of a segment, or before it for -1.
  [[nodiscard]] SWITCHGLU_INLINE int slot_after(const Segment& segment, int index) const {
    return draft_slots == nullptr || index < 0 ? segment.slot : draft_slots[segment.first + index];
  }
  [[nodiscard]] SWITCHGLU_INLINE int position_of(int token) const {
    return at(token).position + token - at(token).first;
  }
};

}  // namespace switchglu
