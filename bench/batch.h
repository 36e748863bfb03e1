#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/stored_layer.h"

namespace switchglu::bench {

/// A call's inputs on the host.
struct Batch {
  DType dtype = DType::kFloat32;
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  std::vector<float> x;           ///< [tokens, H], exact in `dtype`
  std::vector<std::int64_t> ids;  ///< [tokens, top_k]
  std::vector<float> scores;      ///< [tokens, top_k], or empty for each expert's own row
};

/// Distinct experts for each token, chosen uniformly. They repeat only if `top_k` > `experts`.
std::vector<std::int64_t> random_ids(std::int64_t tokens, std::int64_t top_k, std::int64_t experts,
                                     std::uint64_t seed);

/// Normally distributed tokens, `random_ids`, and scores that sum to about one.
Batch random_batch(const GluSpec& spec, std::int64_t tokens, std::int64_t top_k, DType dtype,
                   std::uint64_t seed = 0);

/// Returns the result in float64.
std::vector<double> expected_result(const StoredGlu& layer, const Batch& batch);
/// Returns one token's part of that.
std::vector<double> expected_token(const StoredGlu& layer, const Batch& batch, std::int64_t token);

/// Row `index` of `values`, which has `rows` of them.
template <class T>
std::span<const T> row_of(const std::vector<T>& values, std::int64_t rows, std::int64_t index) {
  const std::size_t length = values.size() / static_cast<std::size_t>(rows);
  return std::span(values).subspan(static_cast<std::size_t>(index) * length, length);
}

}  // namespace switchglu::bench
