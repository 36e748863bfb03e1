#pragma once

// The operators on a model's residual stream: a float32 row for each token, to which every layer
// adds.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "formats/quantizer.h"
#include "ops/sequences.h"

namespace switchglu {

/// The hidden size is a multiple of the first, and at most the second.
inline constexpr int kHiddenVector = Dequantize::kVector;
inline constexpr int kMaxHiddenSize = 8192;

/// residual[i] = scale * table[ids[i]], in each of the residual's streams.
struct Embedding {
  Dequantize table;  ///< only its format and its matrix are used
  int columns = 0;
  float scale = 1;
  int tokens = 0;
  const int* ids = nullptr;  ///< all in range
  float* residual = nullptr;
  int streams = 1;

  [[nodiscard]] SWITCHGLU_INLINE int row_vectors() const { return columns / kHiddenVector; }

  /// Writes vector number `index` of the tokens' embeddings.
  template <class Codec>
  SWITCHGLU_INLINE void write(int index) const {
    const int token = index / row_vectors();
    const int vector = index % row_vectors();
    const auto values = table.values<Codec>(std::int64_t{ids[token]} * row_vectors() + vector);
    for (int stream = 0; stream < streams; ++stream) {
      float* to = residual + (std::int64_t{token} * streams + stream) * columns +
                  std::int64_t{vector} * kHiddenVector;
      for (int i = 0; i < kHiddenVector; ++i) to[i] = scale * values[i];
    }
  }
};

/// Fused add and RMSNorm: residual += x_scale * x, and then y = weights * residual / rms(residual).
/// All arrays are aligned to a vector.
struct AddRmsNorm {
  int count = 0;              ///< of y's rows
  const int* rows = nullptr;  ///< the input row for each of them, or null for 0, 1, 2, ...
  int columns = 0;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;  ///< of x and y
  const void* x = nullptr;        ///< null where there is nothing to add
  float x_scale = 1;
  const float* weights = nullptr;
  float epsilon = 0;
  void* y = nullptr;

  /// Returns where the inputs for a row of y start.
  [[nodiscard]] SWITCHGLU_INLINE int input_offset(int row) const {
    return (rows == nullptr ? row : rows[row]) * columns;
  }
};

/// Gemma's norms on both sides of a part, between one part and the next:
///
///     residual = scale * (residual + sum_weights * norm(sum of weights * norm(term)))
///
/// Then each of the next part's inputs is its weights times norm(residual).
struct SandwichNorm {
  struct Term {
    const void* x = nullptr;  ///< null for none
    const float* weights = nullptr;
  };
  struct Input {
    void* x = nullptr;
    const float* weights = nullptr;  ///< null for none
  };

  int count = 0;              ///< of the inputs' rows
  const int* rows = nullptr;  ///< the residual's row for each of them, or null for 0, 1, 2, ...
  int columns = 0;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  std::array<Term, 2> terms = {};
  const float* sum_weights = nullptr;  ///< null where the sum is not normalized again
  float scale = 1;
  std::array<Input, 3> inputs = {};
  float epsilon = 0;

  [[nodiscard]] int row_count() const { return count; }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const std::int64_t at = std::int64_t{rows == nullptr ? row : rows[row]} * columns;
    float* values = residual + at;
    if (terms[0].x != nullptr) add_terms<Group, X>(at);
    const float factor = inverse_rms<Group>(columns, epsilon, [&](int i) { return values[i]; });
    for (const Input& input : inputs) {
      if (input.weights == nullptr) continue;
      X* to = static_cast<X*>(input.x) + std::int64_t{row} * columns;
      for_each_column<Group>(
          columns, [&](int i) { to[i] = from_float<X>(values[i] * factor * input.weights[i]); });
    }
  }

 private:
  template <class Group, class X>
  SWITCHGLU_INLINE void add_terms(std::int64_t at) const {
    const auto normalized = [&](const Term& term) {
      const X* x = term.x == nullptr ? nullptr : static_cast<const X*>(term.x) + at;
      const float factor = x == nullptr ? 0 : inverse_rms<Group>(columns, epsilon, [&](int i) {
        return to_float(x[i]);
      });
      return [x, factor, weights = term.weights](int i) {
        return x == nullptr ? 0 : to_float(x[i]) * factor * weights[i];
      };
    };
    const auto first = normalized(terms[0]);
    const auto second = normalized(terms[1]);
    const auto sum = [&](int i) { return first(i) + second(i); };
    const float factor = sum_weights == nullptr ? 1 : inverse_rms<Group>(columns, epsilon, sum);
    for_each_column<Group>(columns, [&](int i) {
      const float weight = sum_weights == nullptr ? 1 : factor * sum_weights[i];
      residual[at + i] = scale * (residual[at + i] + weight * sum(i));
    });
  }
};

/// logits = cap * tanh(logits / cap)
struct SoftCap {
  static constexpr int kRowColumns = 1024;

  std::int64_t count = 0;
  float cap = 1;
  float* logits = nullptr;
  DType dtype = DType::kFloat32;

  [[nodiscard]] int row_count() const { return static_cast<int>(ceil_div(count, +kRowColumns)); }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const std::int64_t first = std::int64_t{row} * kRowColumns;
    const auto columns = static_cast<int>(std::min<std::int64_t>(count - first, +kRowColumns));
    for_each_column<Group>(columns, [&](int i) {
      // An overflow has to stay one, or sampling could not report it.
      float& logit = logits[first + i];
      if (std::isfinite(logit)) logit = cap * tanhf(logit / cap);
    });
  }
};

}  // namespace switchglu
