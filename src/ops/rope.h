#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <type_traits>

#include "ops/attention.h"

namespace switchglu {

/// Rotary position embedding in NeoX's layout, of some or all of a head's pairs of columns.
struct Rotary {
  struct Pair {
    float low, high;
  };
  struct alignas(8) CosSin {
    float cosine, sine;

    [[nodiscard]] SWITCHGLU_INLINE Pair rotate(Pair pair) const {
      return {pair.low * cosine - pair.high * sine, pair.high * cosine + pair.low * sine};
    }
  };
  struct Columns {
    int low, high;
  };

  const CosSin* table = nullptr;  ///< [position][pairs]
  int pairs = 0;                  ///< that turn
  int distance = 0;               ///< between their two columns; `pairs`, or half a head

  /// The columns past the rotary part make up the other pairs.
  [[nodiscard]] SWITCHGLU_INLINE Columns columns_of(int pair, int head_dim) const {
    return pair < distance ? Columns{pair, pair + distance}
                           : Columns{pair + distance, pair + head_dim / 2};
  }
  [[nodiscard]] SWITCHGLU_INLINE CosSin angle(int position, int pair) const {
    return pair < pairs ? table[position * pairs + pair] : CosSin{1, 0};
  }
};

/// QK-norm, clipping, RoPE and KV append for the new tokens, with which `Attention` starts.
struct RopeAppend {
  /// The result of the query, key or value projection.
  struct Part {
    Strided x;
    const float* norm = nullptr;  ///< an RMSNorm weight for each of its heads' columns, or null
    int head_step = 1;            ///< 2 where a gate lies after each head
  };
  struct Token {
    int position;
    int page;
  };

  KvCache cache;
  Part parts[3] = {};           ///< queries, keys and values
  bool norms_each_head = true;  ///< or else all of a part's heads together
  float epsilon = 0;
  float clip = 0;  ///< 0 for none
  Rotary rotary = {};
  int count = 0;
  const Token* tokens = nullptr;
  void* queries = nullptr;  ///< [token][head][head_dim]

  [[nodiscard]] SWITCHGLU_INLINE int all_heads() const {
    return cache.heads.num_heads + 2 * cache.heads.num_kv_heads;
  }
};

/// A cooperative group's work on one of a token's `all_heads`. The head has at most `kMaxDim`
/// columns. The constructor reads only what is constant during a model's step, so a kernel runs it
/// ahead of its PDL wait.
template <class Group, class X, bool kTransposesKeys, int kMaxDim>
class RopeHead {
  static constexpr int kPerThread = kMaxDim / 2 / Group::kSize;
  using Pair = Rotary::Pair;
  using Columns = Rotary::Columns;
  enum Kind : std::uint8_t { kQuery, kKey, kValue };

 public:
  SWITCHGLU_INLINE RopeHead(const RopeAppend& op, int token, int head)
      : op_(op),
        token_(token),
        kind_(head < heads_.num_heads ? kQuery : key_or_value(head)),
        head_(kind_ == kQuery ? head
                              : head - heads_.num_heads - (kind_ - kKey) * heads_.num_kv_heads) {
    for_each([&](int index, int pair, bool /*exists*/) {
      columns_[index] = op.rotary.columns_of(pair, heads_.head_dim);
      cos_sin_[index] = op.rotary.angle(token_slot_.position, kind_ == kValue ? half_ : pair);
      weights_[index] = {1, 1};
    });
    // NOLINTNEXTLINE(*-implicit-widening-*): a row has far fewer than 2^31 columns
    if (part_.norm != nullptr) read(weights_, part_.norm + head_ * heads_.head_dim);
  }

  SWITCHGLU_INLINE void run() const {
    X* to = destination();
    const std::ptrdiff_t stride = kTransposesKeys && kind_ == kKey ? kPageTokens : 1;
    run([&](int column, X value) { to[column * stride] = value; });
  }

  /// Calls `store(column, value)` with this thread's results, and writes nothing itself.
  template <class Store>
  SWITCHGLU_INLINE void run(const Store& store) const {
    Pairs values{};
    read(values, row_ + head_ * part_.head_step * heads_.head_dim);
    const float factor = part_.norm == nullptr ? 1 : inverse_rms_of(values);
    for_each([&](int index, int /*pair*/, bool /*exists*/) {
      values[index] = {values[index].low * factor * weights_[index].low,
                       values[index].high * factor * weights_[index].high};
    });
    if (op_.clip > 0) {
      for (Pair& pair : values) pair = {clipped(pair.low), clipped(pair.high)};
    }
    for_each([&](int index, int /*pair*/, bool exists) {
      const Pair rotated = cos_sin_[index].rotate(values[index]);
      if (exists) store(columns_[index].low, from_float<X>(rotated.low));
      if (exists) store(columns_[index].high, from_float<X>(rotated.high));
    });
  }

  /// Returns where the head's first column goes, among the queries or in the cache.
  [[nodiscard]] SWITCHGLU_INLINE X* destination() const {
    if (kind_ == kQuery)
      return static_cast<X*>(op_.queries) + (token_ * heads_.num_heads + head_) * heads_.head_dim;
    const int slot = token_slot_.position % kPageTokens;
    const bool is_transposed = kTransposesKeys && kind_ == kKey;
    return op_.cache.keys<X>(token_slot_.page, head_) +
           ((kind_ - kKey) * op_.cache.tile_elements() +
            slot * (is_transposed ? 1 : heads_.head_dim));
  }

 private:
  using Pairs = std::array<Pair, kPerThread>;

  [[nodiscard]] SWITCHGLU_INLINE Kind key_or_value(int head) const {
    return head < heads_.num_heads + heads_.num_kv_heads ? kKey : kValue;
  }

  /// Calls `visit(index, pair, exists)`. In a group, the last pair stands in for any past the head,
  /// since a branch would keep the loads from being in flight together.
  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    for (int index = 0; index < (Group::kSize == 1 ? half_ : kPerThread); ++index) {
      const int pair = index * Group::kSize + Group::rank();
      visit(index, std::min(pair, half_ - 1), pair < half_);
    }
  }

  template <class T>
  SWITCHGLU_INLINE void read(Pairs& pairs, const T* head) const {
    for_each([&](int index, int /*pair*/, bool /*exists*/) {
      pairs[index] = {to_float(head[columns_[index].low]), to_float(head[columns_[index].high])};
    });
  }

  [[nodiscard]] SWITCHGLU_INLINE float inverse_rms_of(const Pairs& values) const {
    float squares = 0;
    int columns = heads_.head_dim;
    if (op_.norms_each_head) {
      for_each([&](int index, int /*pair*/, bool exists) {
        const auto [low, high] = values[index];
        squares += exists ? low * low + high * high : 0;
      });
    } else {
      columns *= kind_ == kQuery ? heads_.num_heads : heads_.num_kv_heads;
      for (int i = Group::rank(); i < columns; i += Group::kSize) {
        squares += to_float(row_[i]) * to_float(row_[i]);
      }
    }
    return inverse_rms(Group::sum(squares), columns, op_.epsilon);
  }

  /// NaN passes through.
  [[nodiscard]] SWITCHGLU_INLINE float clipped(float value) const {
    return fabsf(value) > op_.clip ? copysignf(op_.clip, value) : value;
  }

  const RopeAppend& op_;
  const Heads& heads_ = op_.cache.heads;
  const int half_ = heads_.head_dim / 2;
  const int token_;
  const Kind kind_;
  const int head_;  ///< among the queries, the keys or the values
  const RopeAppend::Part& part_ = op_.parts[kind_];
  const X* row_ = part_.x.template row<X>(token_);
  const RopeAppend::Token token_slot_ = op_.tokens[token_];
  std::array<Columns, kPerThread> columns_{};
  std::array<Rotary::CosSin, kPerThread> cos_sin_{};
  Pairs weights_{};
};

/// The values of `kMaxDim`. Smaller heads need fewer registers.
inline constexpr std::array kRopeDims{128, 256, kMaxHeadDim};

/// Calls `visit` with the least of them that holds a head.
template <std::size_t kIndex = 0, class Visit>
auto visit_max_dim(int head_dim, const Visit& visit) {
  if constexpr (kIndex + 1 < kRopeDims.size()) {
    if (head_dim > kRopeDims[kIndex]) return visit_max_dim<kIndex + 1>(head_dim, visit);
  }
  return visit(std::integral_constant<int, kRopeDims[kIndex]>());
}

}  // namespace switchglu
