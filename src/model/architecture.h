#pragma once

// What config.json and a family's code say of a model, but for its experts.

#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/attention.h"
#include "checkpoint/config.h"
#include "model/rope.h"

namespace switchglu::model {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxContext = 1 << 20;

/// How queries and keys are normalised.
enum class HeadNorm : std::uint8_t { kNone, kEachHead, kAllHeads };

struct Architecture {
  /// Refuses an unknown family, listing those that there are, and sizes past the limits.
  explicit Architecture(const Config& config);

  [[nodiscard]] int layers() const { return static_cast<int>(windows.size()); }
  [[nodiscard]] int query_columns() const { return heads.queries * heads.size; }
  [[nodiscard]] int key_columns() const { return heads.keys * heads.size; }

  std::string_view family;
  int hidden = 0;
  int vocabulary = 0;
  int context = 0;
  float epsilon = 0;

  Heads heads;
  HeadNorm head_norm = HeadNorm::kNone;
  bool has_sinks = false;
  bool needs_qkv_bias = false;
  bool needs_output_bias = false;
  bool has_shared_expert = false;
  float clip = 0;            ///< of queries, keys and values; 0 for none
  std::vector<int> windows;  ///< the positions that a token sees, in each layer
  Rope rope;

  float embedding_scale = 1;
  float attention_scale = 1;
  float residual_scale = 1;  ///< of what a layer adds
  float logit_scale = 1;
};

}  // namespace switchglu::model
