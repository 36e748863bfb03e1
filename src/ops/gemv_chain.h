#pragma once

// All that lies between the cores of two mixers, for a few tokens, as one operator:
//
//   output projection -> add, norm -> router -> top-k -> experts -> add, norm -> input projections
//
// In decoding each of those is over in about the time that a launch takes, so a GPU runs them in
// one persistent kernel. `Backend::can_run` says whether a device takes a chain.

#include <array>
#include <cstddef>

#include "ops/experts.h"
#include "ops/top_k.h"

namespace switchglu {

struct GemvChain {
  static constexpr int kMaxTokens = DeferredNorm::kMaxTokens;
  static constexpr int kMaxInputProjections = 4;

  /// Returns the size of the *exchange*, through which a pass's chains hand on their vectors.
  static constexpr int exchange_bytes(int tokens) { return tokens * (96 << 10); }

  /// It ends in the norm ahead of the router, whose x the chain keeps to itself.
  Gemm output_projection;
  PackedMatrix router = {};
  TopK top_k = {};  ///< without its logits and outputs. Shared experts are among `experts`.
  ExpertBank experts = {};
  /// They start with the norm that takes the experts' result. Without any, that result goes to `y`.
  std::array<Gemm, kMaxInputProjections> input_projections = {};
  int input_count = 0;
  void* y = nullptr;

  std::byte* exchange = nullptr;  ///< which nothing else writes during the pass
  int number = 0;                 ///< of chains that the pass has run before this one
};

}  // namespace switchglu
