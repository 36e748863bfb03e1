#pragma once

// Hyper-connections, and what Qwen4's n-gram embedding adds to them. The residual is several
// *streams* of float32 for each token. A part's input is a gated mean of the normalized streams,
// and each stream takes its own multiple of the part's result, the *injection*:
//
//     normed = norm(streams);   low | injection logits = GEMM(normed);   gates = GEMM(silu(low))
//     x = mean(sigmoid(gates) * normed);   streams += injection * part(x)

#include <cmath>
#include <cstdint>

#include "ops/convolution.h"

namespace switchglu {

inline constexpr int kMaxStreams = 8;

struct Streams {
  int tokens = 0;
  int count = 0;    ///< for each token
  int columns = 0;  ///< of each stream

  /// Returns where a stream starts in an array of [token][stream][column].
  [[nodiscard]] SWITCHGLU_INLINE std::int64_t offset(int token, int stream) const {
    return (std::int64_t{token} * count + stream) * columns;
  }
};

/// Adds the last part's result to each stream, and normalizes each on its own.
struct InjectAndNorm {
  Streams streams;
  const int* rows = nullptr;  ///< the input token for each of `normed`'s, or null for 0, 1, 2, ...
  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  const void* added = nullptr;        ///< [token][column], or null where there is nothing to add
  const float* injections = nullptr;  ///< [token][stream]
  const float* weights = nullptr;     ///< [stream][column]
  float epsilon = 0;
  void* normed = nullptr;

  [[nodiscard]] int row_count() const { return streams.tokens * streams.count; }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int columns = streams.columns;
    const int stream = row % streams.count;
    const int token = rows == nullptr ? row / streams.count : rows[row / streams.count];
    float* values = residual + streams.offset(token, stream);
    if (added != nullptr) {
      const X* from = Strided{added, columns}.row<X>(token);
      const float injection = injections[token * streams.count + stream];
      for_each_column<Group>(columns, [&](int i) { values[i] += injection * to_float(from[i]); });
    }
    const float factor = inverse_rms<Group>(columns, epsilon, [&](int i) { return values[i]; });
    const float* own = weights + streams.offset(0, stream);
    X* to = static_cast<X*>(normed) + std::int64_t{row} * columns;
    for_each_column<Group>(columns,
                           [&](int i) { to[i] = from_float<X>(values[i] * factor * own[i]); });
  }
};

/// Activates the low-rank values between the two GEMMs, and the injections beside them.
struct ActivateLowRank {
  Streams streams;
  int rank = 0;
  DType dtype = DType::kFloat32;
  Strided low;
  Strided injection_logits;  ///< without data before the head
  void* activated = nullptr;
  float* injections = nullptr;

  [[nodiscard]] int row_count() const { return streams.tokens; }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int token) const {
    const float scale = 1 / static_cast<float>(streams.count);
    X* to = static_cast<X*>(activated) + std::int64_t{token} * rank;
    for_each_column<Group>(
        rank, [&](int i) { to[i] = from_float<X>(silu(scale * to_float(low.row<X>(token)[i]))); });
    if (injection_logits.data == nullptr) return;
    for_each_column<Group>(streams.count, [&](int i) {
      injections[token * streams.count + i] =
          2 * sigmoid(scale * to_float(injection_logits.row<X>(token)[i]));
    });
  }
};

/// x = the mean over the streams of sigmoid(gates) * normed
struct MixStreams {
  static constexpr int kRowColumns = 256;  ///< so that one token occupies several groups

  Streams streams;
  DType dtype = DType::kFloat32;
  const void* normed = nullptr;
  const void* gates = nullptr;
  void* x = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int token_rows() const {
    return ceil_div(streams.columns, +kRowColumns);
  }
  [[nodiscard]] int row_count() const { return streams.tokens * token_rows(); }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int token = row / token_rows();
    const int first = row % token_rows() * kRowColumns;
    X* to = static_cast<X*>(x) + std::int64_t{token} * streams.columns + first;
    for_each_column<Group>(std::min(streams.columns - first, +kRowColumns), [&](int i) {
      float sum = 0;
      for (int stream = 0; stream < streams.count; ++stream) {
        const std::int64_t at = streams.offset(token, stream) + first + i;
        sum += sigmoid(to_float(static_cast<const X*>(gates)[at])) *
               to_float(static_cast<const X*>(normed)[at]);
      }
      to[i] = from_float<X>(sum / static_cast<float>(streams.count));
    });
  }
};

/// Adds an n-gram embedding's value to each stream, gated by how well its key matches the stream.
/// It also writes that term normalized, for `AddConvolved`.
struct GateNgrams {
  Streams streams;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  const void* queries = nullptr;  ///< the normalized streams
  Strided keys;                   ///< [token][stream][column]
  Strided values;                 ///< [token][column]
  const float* key_weights = nullptr;
  const float* term_weights = nullptr;
  float epsilon = 0;
  void* normed_terms = nullptr;

  [[nodiscard]] int row_count() const { return streams.tokens * streams.count; }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int columns = streams.columns;
    const std::int64_t own = streams.offset(0, row % streams.count);
    const std::int64_t at = std::int64_t{row} * columns;
    const X* query = static_cast<const X*>(queries) + at;
    const X* key = keys.row<X>(row / streams.count) + own;
    const X* value = values.row<X>(row / streams.count);

    const float match =
        sum_columns<Group>(
            columns,
            [&](int i) { return to_float(key[i]) * key_weights[own + i] * to_float(query[i]); }) *
        inverse_rms<Group>(columns, epsilon, [&](int i) { return to_float(key[i]); }) /
        sqrtf(static_cast<float>(columns));
    constexpr float kLeastMatch = 1e-6F;
    const float root = sqrtf(fabsf(match) < kLeastMatch ? kLeastMatch : fabsf(match));
    const float gate = sigmoid(match == 0 ? 0 : copysignf(root, match));

    const auto term = [&](int i) { return gate * to_float(value[i]); };
    const float factor = inverse_rms<Group>(columns, epsilon, term);
    for_each_column<Group>(columns, [&](int i) {
      residual[at + i] += term(i);
      static_cast<X*>(normed_terms)[at + i] =
          from_float<X>(term(i) * factor * term_weights[own + i]);
    });
  }
};

/// residual += silu(convolution)
struct AddConvolved {
  Streams streams;
  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  Convolution convolution;
  Segments segments;

  [[nodiscard]] int row_count() const { return streams.tokens * streams.count; }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int token = row / streams.count;
    const Segment& segment = segments.at(token);
    const int first = row % streams.count * streams.columns;
    float* to = residual + std::int64_t{row} * streams.columns;
    for_each_column<Group>(streams.columns, [&](int i) {
      to[i] += silu(convolution.value<X>(segment, token - segment.first, first + i));
    });
  }
};

}  // namespace switchglu
