#pragma once

// Causal attention over a cache of *pages*, for tokens of any number of sequences at once.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/floats.h"
#include "switchglu/plan.h"

namespace switchglu {

inline constexpr int kPageTokens = 64;
/// A head's size is a multiple of the first, and at most the second.
inline constexpr int kHeadGranule = 16;
inline constexpr int kMaxHeadSize = 128;

struct Heads {
  int queries = 0;
  int keys = 0;  ///< and as many of values
  int size = 0;

  /// The heads of queries that share one of keys.
  [[nodiscard]] SWITCHGLU_INLINE int group() const { return queries / keys; }
};

/// One layer's: [page][head][its keys | its values], where the order within each is the device's.
struct Cache {
  Heads heads;
  DType dtype = DType::kFloat32;  ///< of the activations too
  void* data = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int tile_elements() const { return kPageTokens * heads.size; }
  [[nodiscard]] std::size_t page_bytes() const {
    return size_of(dtype) * 2 * heads.keys * tile_elements();
  }

  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* keys(int page, int head) const {
    return static_cast<X*>(data) + (std::int64_t{page} * heads.keys + head) * 2 * tile_elements();
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* values(int page, int head) const {
    return keys<X>(page, head) + tile_elements();
  }
};

/// Normalises, clips and turns the heads of new tokens, and puts keys and values in the cache.
struct Rotation {
  /// The result of one projection.
  struct Part {
    const void* data = nullptr;
    int pitch = 0;
    const float* norm = nullptr;  ///< a weight for each of its columns, or null
  };
  struct alignas(8) Turn {
    float cosine, sine;
  };
  struct Token {
    int position;
    int page;
  };

  Cache cache;
  Part parts[3] = {};           ///< queries, keys and values
  bool norms_each_head = true;  ///< or else a part's heads together
  float epsilon = 0;
  float clip = 0;               ///< 0 for none
  const Turn* turns = nullptr;  ///< [position][half a head]
  int count = 0;
  const Token* tokens = nullptr;
  void* queries = nullptr;  ///< [token][head][size]
  void* stream = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int all_heads() const {
    return cache.heads.queries + 2 * cache.heads.keys;
  }
};

/// Up to `kPageTokens` successive tokens of one sequence. With one head of keys, a *row* is one of
/// them with one head of that group: token * group + head.
struct Stretch {
  int first;  ///< among the call's tokens
  int count;
  int position;  ///< of the first
  int pages_at;  ///< where its sequence's pages are listed
};

struct Attention {
  Cache cache;
  int window = 0;  ///< the positions that a token sees, its own among them
  float scale = 1;
  const float* sinks = nullptr;  ///< for each head, a logit that has no value; or null
  int count = 0;
  int singles = 0;  ///< how many of the first stretches are known to have one token
  const Stretch* stretches = nullptr;
  const int* pages = nullptr;
  const void* queries = nullptr;
  void* y = nullptr;  ///< like the queries
  bool batch_invariant = false;
  std::optional<Isa> max_isa = {};
  void* workspace = nullptr;
  void* stream = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int position_of(const Stretch& stretch, int row) const {
    return stretch.position + row / cache.heads.group();
  }
  [[nodiscard]] SWITCHGLU_INLINE int head_of(int key_head, int row) const {
    return key_head * cache.heads.group() + row % cache.heads.group();
  }
  /// Where a row starts in the queries and in y.
  [[nodiscard]] SWITCHGLU_INLINE int row_at(const Stretch& stretch, int key_head, int row) const {
    const int token = stretch.first + row / cache.heads.group();
    return (token * cache.heads.queries + head_of(key_head, row)) * cache.heads.size;
  }
  [[nodiscard]] SWITCHGLU_INLINE int first_seen(int position) const {
    return position < window ? 0 : position - window + 1;
  }
};

}  // namespace switchglu
