#pragma once

// The operators on a model's residual stream: a float32 row for each token, to which every layer
// adds.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "formats/quantizer.h"
#include "ops/row_operator.h"

namespace switchglu {

/// The hidden size is a multiple of the first, and at most the second.
inline constexpr int kHiddenVector = Dequantize::kVector;
inline constexpr int kMaxHiddenSize = 8192;
static_assert(kHiddenVector % kRowVector == 0);

/// residual[i] = scale * table[ids[i]], in each of the residual's streams.
struct Embedding {
  Dequantize table;  ///< only its format and its matrix are used
  int columns = 0;
  float scale = 1;
  int tokens = 0;
  const int* ids = nullptr;  ///< in range, or negative where sampling has failed
  float* residual = nullptr;
  int streams = 1;

  [[nodiscard]] SWITCHGLU_INLINE int row_vectors() const { return columns / kHiddenVector; }

  /// Writes vector number `index` of the tokens' embeddings.
  template <class Codec>
  SWITCHGLU_INLINE void write(int index) const {
    const int token = index / row_vectors();
    const int vector = index % row_vectors();
    const auto values =
        table.values<Codec>(std::int64_t{std::max(ids[token], 0)} * row_vectors() + vector);
    for (int stream = 0; stream < streams; ++stream) {
      float* to = residual + (std::int64_t{token} * streams + stream) * columns +
                  std::int64_t{vector} * kHiddenVector;
      for (int i = 0; i < kHiddenVector; ++i) to[i] = scale * values[i];
    }
  }
};

/// Fused add and RMSNorm: residual += x_scale * x, and then y = weights * residual / rms(residual).
struct AddRmsNorm {
  static constexpr int kMaxColumns = kMaxHiddenSize;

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

  [[nodiscard]] int row_count() const { return count; }
  [[nodiscard]] int row_columns() const { return columns; }

  template <class Row, class X>
  SWITCHGLU_INLINE void run(int number) const {
    const Row row{columns};
    const int at = (rows == nullptr ? number : rows[number]) * columns;
    const auto factors = row.read(weights);
    row.wait();
    auto values = row.read(residual + at);
    if (x != nullptr) {
      const auto added = row.read(static_cast<const X*>(x) + at);
      values = row.write(residual + at, [&](int i) { return values(i) + x_scale * added(i); });
    }
    const float inverse = row.inverse_rms(values, epsilon);
    row.write(static_cast<X*>(y) + std::int64_t{number} * columns,
              [&](int i) { return values(i) * inverse * factors(i); });
  }
};

/// Gemma's norms on both sides of a part, between one part and the next:
///
///     residual = scale * (residual + sum_weights * norm(sum of weights * norm(term)))
///
/// Then each of the next part's inputs is its weights times norm(residual).
struct SandwichNorm {
  static constexpr int kMaxColumns = kMaxHiddenSize;

  /// A result or an input, with the weights of its norm. Those are null for none.
  struct Normed {
    void* x = nullptr;
    const float* weights = nullptr;
  };

  int count = 0;              ///< of the inputs' rows
  const int* rows = nullptr;  ///< the residual's row for each of them, or null for 0, 1, 2, ...
  int columns = 0;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  std::array<Normed, 2> terms = {};
  const float* sum_weights = nullptr;  ///< only a sum of two terms is normalized again
  float scale = 1;
  std::array<Normed, 3> inputs = {};
  float epsilon = 0;

  [[nodiscard]] int row_count() const { return count; }
  [[nodiscard]] int row_columns() const { return columns; }

  template <class Row, class X>
  SWITCHGLU_INLINE void run(int number) const {
    const Row row{columns};
    const auto values =
        add_terms<X>(row, std::int64_t{rows == nullptr ? number : rows[number]} * columns);
    const std::array weights{row.read_any(inputs[0].weights), row.read_any(inputs[1].weights),
                             row.read_any(inputs[2].weights)};
    const float inverse = row.inverse_rms(values, epsilon);
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      if (inputs[input].weights == nullptr) continue;
      row.write(static_cast<X*>(inputs[input].x) + std::int64_t{number} * columns,
                [&](int i) { return values(i) * inverse * weights[input](i); });
    }
  }

 private:
  /// Returns the new residual.
  template <class X, class Row>
  [[nodiscard]] SWITCHGLU_INLINE auto add_terms(const Row& row, std::int64_t at) const {
    const std::array weights{row.read_any(terms[0].weights), row.read_any(terms[1].weights),
                             row.read_any(sum_weights)};
    row.wait();
    const auto values = row.read(residual + at);
    const auto read = [&](const Normed& term) {
      return row.read_any(term.weights == nullptr ? nullptr : static_cast<const X*>(term.x) + at);
    };
    const std::array results{read(terms[0]), read(terms[1])};
    const auto normed = [&](const auto& term, const auto& factors) {
      const float inverse = row.inverse_rms(term, epsilon);
      return [&term, &factors, inverse](int i) { return term(i) * inverse * factors(i); };
    };
    const auto add = [&](const auto& term) {
      return row.write(residual + at, [&](int i) { return scale * (values(i) + term(i)); });
    };

    if (terms[0].weights == nullptr) return values;
    const auto first = normed(results[0], weights[0]);
    if (terms[1].weights == nullptr) return add(first);
    const auto second = normed(results[1], weights[1]);
    const auto sum = [&](int i) { return first(i) + second(i); };
    return add(normed(sum, weights[2]));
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
