#pragma once

#include <cstdint>
#include <string_view>

namespace switchglu {

/// How a token's logits become its experts and their scores.
struct RoutingRule {
  enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  /// Divides the chosen scores by their sum. Softmax is then the same as one over the top k alone.
  bool normalize = true;
  /// The experts form `groups` equal runs, and are chosen from the best `top_groups`. A group is as
  /// good as its best expert under softmax, and otherwise as the sum of its best two.
  int groups = 1;
  int top_groups = 1;
  float scale = 1;  ///< multiplies the scores last

  /// Reads "softmax", "sigmoid" or "sqrt_softplus".
  static Scoring parse_scoring(std::string_view name);
};

std::string_view to_string(RoutingRule::Scoring scoring);

}  // namespace switchglu
