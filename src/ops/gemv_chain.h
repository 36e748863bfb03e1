#pragma once

// All that lies between the cores of two mixers, for a few tokens, as one operator:
//
//   output projection -> add, norm -> router -> top-k -> experts -> add, norm -> input projections
//
// In decoding each of those is over in about the time that a launch takes, so a GPU runs them in
// one persistent kernel. `Backend::can_run` says whether a device takes a chain. With
// hyper-connections, each "add, norm" is followed by their two low-rank projections.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/expert_cache.h"
#include "ops/experts.h"
#include "ops/top_k.h"

namespace switchglu {

/// A cache of experts that live in host memory, as a chain of one token uses it. The CPU computes
/// every miss, and the cache stays as it is.
struct ChainCache {
  const std::int32_t* slot_of_expert = nullptr;  ///< null where all the experts are resident
  CacheCounts* counts = nullptr;
  Handoff handoff = {};
  HostRequest request = {};
  float timeout_seconds = 0;

  SWITCHGLU_INLINE explicit operator bool() const { return slot_of_expert != nullptr; }
};

/// What a chain of one token needs for hyper-connections. See ops/hyper_connection.h. Its two norms
/// then have a residual and weights for each stream.
struct ChainStreams {
  static constexpr int kCount = 4;  ///< A chain takes no other number of streams.

  struct LowRank {
    PackedMatrix down = {};  ///< with the injections' logits
    PackedMatrix up = {};
  };

  /// They come from the connection before the chain, and go to the one after it. Null for one
  /// stream.
  float* injections = nullptr;
  LowRank before_experts = {}, before_inputs = {};
};

struct GemvChain {
  static constexpr int kMaxTokens = DeferredNorm::kMaxTokens;
  static constexpr int kMaxInputProjections = 4;

  /// Returns the size of the *exchange*, through which a pass's chains hand on their vectors.
  static constexpr int exchange_bytes(int tokens, bool has_streams) {
    return std::max(tokens, has_streams ? 2 : 1) * (96 << 10);
  }

  /// It ends in the norm ahead of the router, whose x the chain keeps to itself.
  Gemm output_projection;
  PackedMatrix router = {};
  TopK top_k = {};          ///< without its logits and outputs. Shared experts are among `experts`.
  ExpertBank experts = {};  ///< or the slots of the `cache`
  ChainCache cache = {};
  /// They start with the norm that takes the experts' result. Without any, that result goes to `y`.
  std::array<Gemm, kMaxInputProjections> input_projections = {};
  int input_count = 0;
  bool precedes_delta_rule = false;  ///< or else attention; it matters only for speed
  void* y = nullptr;
  ChainStreams streams = {};

  std::byte* exchange = nullptr;  ///< which nothing else writes during the pass
  int number = 0;                 ///< of chains that the pass has run before this one
};

}  // namespace switchglu
