#pragma once

// Causal grouped-query attention (GQA) over a paged KV cache, for any number of sequences at once.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/row_operator.h"
#include "ops/sequences.h"

namespace switchglu {

inline constexpr int kPageTokens = 64;
/// `head_dim` is a multiple of the first, and at most the second.
inline constexpr int kHeadDimMultiple = 16;
inline constexpr int kMaxHeadDim = 512;

struct Heads {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;

  /// Returns how many query heads share a KV head.
  [[nodiscard]] SWITCHGLU_INLINE int group() const { return num_heads / num_kv_heads; }
};

/// One layer's cache: [page][KV head][keys | values]. The order within keys and values is the
/// device's own.
struct KvCache {
  Heads heads;
  DType dtype = DType::kFloat32;  ///< of the activations too
  void* data = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int tile_elements() const { return kPageTokens * heads.head_dim; }

  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* keys(int page, int head) const {
    return static_cast<X*>(data) +
           (std::int64_t{page} * heads.num_kv_heads + head) * 2 * tile_elements();
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* values(int page, int head) const {
    return keys<X>(page, head) + tile_elements();
  }
};

/// Up to `kPageTokens` successive tokens of one sequence. For one KV head, the tile's *rows* are
/// its tokens times the query heads of that group: row = token * group + head.
struct QueryTile {
  int first;  ///< among the call's tokens
  int count;
  int position;    ///< of the first token in its sequence
  int page_table;  ///< where the sequence's pages are listed in `Attention::pages`
};

/// The positions that indexed attention sees, in groups of a few successive tokens. A *place* is a
/// page's number times `kPageTokens`, plus a token's index in it.
struct KeySelection {
  /// [token][budget + 1]: the first place of each whole group in order, and then of any unfinished
  /// one. It is null where attention sees every position.
  const int* places = nullptr;
  int group_bits = 0;  ///< a group's tokens are two to this power
  int budget = 0;

  [[nodiscard]] SWITCHGLU_INLINE int group_tokens() const { return 1 << group_bits; }

  /// Returns a token's position among those that it sees.
  [[nodiscard]] SWITCHGLU_INLINE int packed_position(int position) const {
    const int dropped = ((position + 1) >> group_bits) - budget;
    return places == nullptr || dropped <= 0 ? position : position - dropped * group_tokens();
  }
  /// Returns the place of what a token sees at a packed position.
  [[nodiscard]] SWITCHGLU_INLINE int place(int token, int packed) const {
    return places[std::int64_t{token} * (budget + 1) + (packed >> group_bits)] +
           (packed & (group_tokens() - 1));
  }
};

/// The first tiles of a call, as long as they are short: a decoding token, or one with its draft.
struct ShortTiles {
  static constexpr int kMaxTokens = 16;
  static constexpr int kMaxHeadDim = 128;  ///< The GPU's kernel for short tiles takes no more.

  int count = 0;
  int tokens = 0;      ///< of them all
  int max_tokens = 0;  ///< in one
  /// Whether any ends past `kShortContext`. A CUDA graph knows no more of their positions.
  bool see_long_context = false;

  static constexpr int kShortContext = 2048;
  /// Counts the next tile in.
  void add(int tile_tokens, int end_position) {
    ++count;
    tokens += tile_tokens;
    max_tokens = std::max(max_tokens, tile_tokens);
    see_long_context |= end_position > kShortContext;
  }
  auto operator<=>(const ShortTiles&) const = default;
};

struct RopeAppend;

struct Attention {
  KvCache cache;
  int window = 0;  ///< how many positions a token sees, its own among them
  float scale = 1;
  const float* sinks = nullptr;  ///< for each head, a logit that has no value; or null
  int tile_count = 0;            ///< With 0, the call only appends keys and values to the cache.
  int decode_tokens = 0;         ///< how many of the first tiles are known to have one token
  const QueryTile* tiles = nullptr;
  const int* pages = nullptr;
  const void* queries = nullptr;  ///< [token][head][head_dim]
  void* y = nullptr;              ///< like the queries
  /// If there is data, y is multiplied by its sigmoid. Its heads lie twice `head_dim` apart.
  Strided gates = {};
  KeySelection selection = {};
  ShortTiles short_tiles = {};
  /// Unless it is null, this first makes the queries and appends to the cache, from parts that do
  /// not overlap y. A GPU may keep the queries of short tiles to itself. Only the host reads this.
  const RopeAppend* append = nullptr;

  [[nodiscard]] SWITCHGLU_INLINE int position_of(const QueryTile& tile, int row) const {
    return tile.position + row / cache.heads.group();
  }
  [[nodiscard]] SWITCHGLU_INLINE int head_of(int kv_head, int row) const {
    return kv_head * cache.heads.group() + row % cache.heads.group();
  }
  /// Returns where a row starts in the queries and in y.
  [[nodiscard]] SWITCHGLU_INLINE int row_offset(const QueryTile& tile, int kv_head, int row) const {
    const int token = tile.first + row / cache.heads.group();
    return (token * cache.heads.num_heads + head_of(kv_head, row)) * cache.heads.head_dim;
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE const X* gates_of(int token, int head) const {
    return gates.row<X>(token) + 2 * head * cache.heads.head_dim;
  }
  [[nodiscard]] SWITCHGLU_INLINE int window_start(int position) const {
    return position < window ? 0 : position - window + 1;
  }
};

}  // namespace switchglu
