#pragma once

// What a model's operators share: the sequences of a step, and operators that work row by row.

#include <concepts>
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

  [[nodiscard]] SWITCHGLU_INLINE const Segment& at(int token) const {
    return list[of_token[token]];
  }
  [[nodiscard]] SWITCHGLU_INLINE int position_of(int token) const {
    return at(token).position + token - at(token).first;
  }
};

/// An operator of independent rows, which has one definition for both devices. A cooperative group
/// calls `run<Group, X>(row)`, where X is of `dtype`.
template <class Op>
concept RowOperator = requires(const Op& op) {
  { op.row_count() } -> std::same_as<int>;
  { op.dtype } -> std::convertible_to<DType>;
};

/// Calls `visit(i)` for this thread's share of the `count` columns of a row.
template <class Group, class Visit>
SWITCHGLU_INLINE void for_each_column(int count, const Visit& visit) {
  for (int i = Group::rank(); i < count; i += Group::kSize) visit(i);
}

/// Returns the sum of `term(i)` over a row, which it calls once for each column.
template <class Group, class Term>
SWITCHGLU_INLINE float sum_columns(int count, const Term& term) {
  float sum = 0;
  for_each_column<Group>(count, [&](int i) { sum += term(i); });
  return Group::sum(sum);
}

/// Returns 1 / sqrt(mean(value(i)^2) + epsilon) over a row.
template <class Group, class Value>
SWITCHGLU_INLINE float inverse_rms(int count, float epsilon, const Value& value) {
  const float squares = sum_columns<Group>(count, [&](int i) {
    const float each = value(i);
    return each * each;
  });
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
}

SWITCHGLU_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
SWITCHGLU_INLINE float silu(float x) { return x * sigmoid(x); }

}  // namespace switchglu
