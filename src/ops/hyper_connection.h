#pragma once

// Hyper-connections, and what Qwen4's n-gram embedding adds to them. The residual is several
// *streams* of float32 for each token. A part's input is a gated mean of the normalized streams,
// and each stream takes its own multiple of the part's result, the *injection*:
//
//     normed = norm(streams);   low | injection logits = GEMM(normed);   gates = GEMM(silu(low))
//     x = mean(sigmoid(gates) * normed);   streams += injection * part(x)

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "ops/convolution.h"
#include "ops/norm.h"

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
  static constexpr int kMaxColumns = kMaxHiddenSize;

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
  [[nodiscard]] int row_columns() const { return streams.columns; }

  template <class Row, class X>
  SWITCHGLU_INLINE void run(int number) const {
    const Row row{streams.columns};
    const int stream = number % streams.count;
    const int token = rows == nullptr ? number / streams.count : rows[number / streams.count];
    float* own = residual + streams.offset(token, stream);
    const auto factors = row.read(weights + streams.offset(0, stream));
    row.wait();
    auto values = row.read(own);
    if (added != nullptr) {
      const auto result = row.read(Strided{added, streams.columns}.row<X>(token));
      const float injection = injections[token * streams.count + stream];
      values = row.write(own, [&](int i) { return values(i) + injection * result(i); });
    }
    const float inverse = row.inverse_rms(values, epsilon);
    row.write(static_cast<X*>(normed) + std::int64_t{number} * streams.columns,
              [&](int i) { return values(i) * inverse * factors(i); });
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
  static constexpr int kMaxColumns = 1024;  ///< so a token may take several rows

  Streams streams;
  DType dtype = DType::kFloat32;
  const void* normed = nullptr;
  const void* gates = nullptr;
  void* x = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int token_rows() const {
    return ceil_div(streams.columns, +kMaxColumns);
  }
  [[nodiscard]] int row_count() const { return streams.tokens * token_rows(); }
  [[nodiscard]] int row_columns() const { return std::min(streams.columns, +kMaxColumns); }

  /// Each number of streams has its own code, which keeps them all in registers.
  template <class Row, class X, int kStreams = 1>
  SWITCHGLU_INLINE void run(int number) const {
    if constexpr (kStreams < kMaxStreams) {
      if (streams.count > kStreams) return run<Row, X, kStreams + 1>(number);
    }
    const int token = number / token_rows();
    const int first = number % token_rows() * kMaxColumns;
    const Row row{std::min(streams.columns - first, +kMaxColumns)};
    row.wait();
    using Each = std::array<typename Row::template Values<X>, kStreams>;
    Each values{};
    Each logits{};
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::int64_t at = streams.offset(token, stream) + first;
      values[stream] = row.read(static_cast<const X*>(normed) + at);
      logits[stream] = row.read(static_cast<const X*>(gates) + at);
    }
    row.write(static_cast<X*>(x) + std::int64_t{token} * streams.columns + first, [&](int i) {
      float sum = 0;
      for (int stream = 0; stream < kStreams; ++stream)
        sum += Row::sigmoid(logits[stream](i)) * values[stream](i);
      return sum * (1.0F / kStreams);
    });
  }
};

/// Adds an n-gram embedding's value to each stream, gated by how well its key matches the stream.
/// It also writes that term normalized, for `AddConvolved`.
struct GateNgrams {
  static constexpr int kMaxColumns = kMaxHiddenSize;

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
  [[nodiscard]] int row_columns() const { return streams.columns; }

  template <class Row, class X>
  SWITCHGLU_INLINE void run(int number) const {
    const Row row{streams.columns};
    const int token = number / streams.count;
    const std::int64_t own = streams.offset(0, number % streams.count);
    const std::int64_t at = std::int64_t{number} * streams.columns;
    const auto key_factors = row.read(key_weights + own);
    const auto term_factors = row.read(term_weights + own);
    row.wait();
    const auto query = row.read(static_cast<const X*>(queries) + at);
    const auto key = row.read(keys.row<X>(token) + own);
    const auto value = row.read(values.row<X>(token));
    const auto stream = row.read(residual + at);

    const float match = row.sum([&](int i) { return key(i) * key_factors(i) * query(i); }) *
                        row.inverse_rms(key, epsilon) / sqrtf(static_cast<float>(streams.columns));
    constexpr float kLeastMatch = 1e-6F;
    const float root = sqrtf(fabsf(match) < kLeastMatch ? kLeastMatch : fabsf(match));
    const float gate = sigmoid(match == 0 ? 0 : copysignf(root, match));

    const auto term = [&](int i) { return gate * value(i); };
    const float inverse = row.inverse_rms(term, epsilon);
    row.write(residual + at, [&](int i) { return stream(i) + term(i); });
    row.write(static_cast<X*>(normed_terms) + at,
              [&](int i) { return term(i) * inverse * term_factors(i); });
  }
};

/// residual += silu(convolution)
struct AddConvolved {
  static constexpr int kRowChannels = 256;

  float* residual = nullptr;
  DType dtype = DType::kFloat32;
  Convolution convolution;
  Segments segments;

  [[nodiscard]] SWITCHGLU_INLINE int token_rows() const {
    return ceil_div(convolution.channels, +kRowChannels);
  }
  [[nodiscard]] int row_count() const { return segments.tokens * token_rows(); }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int token = row / token_rows();
    const int first = row % token_rows() * kRowChannels;
    const Segment& segment = segments.at(token);
    float* to = residual + std::int64_t{token} * convolution.channels + first;
    for_each_column<Group>(std::min(convolution.channels - first, +kRowChannels), [&](int i) {
      const float own =
          convolution.own_weight(first + i) * to_float(convolution.x.row<X>(token)[first + i]);
      to[i] += silu(convolution.earlier_taps<X>(segment, token - segment.first, first + i) + own);
    });
  }
};

}  // namespace switchglu
