#pragma once

#include <array>
#include <cmath>
#include <cstddef>

#include "ops/attention.h"

namespace switchglu {

/// QK-norm, clipping, RoPE and KV append for the new tokens, in one operator.
struct RopeAppend {
  /// The result of the query, key or value projection.
  struct Part {
    const void* data = nullptr;
    int stride = 0;
    const float* norm = nullptr;  ///< an RMSNorm weight for each of its columns, or null
  };
  struct alignas(8) CosSin {
    float cosine, sine;
  };
  struct Token {
    int position;
    int page;
  };

  KvCache cache;
  Part parts[3] = {};           ///< queries, keys and values
  bool norms_each_head = true;  ///< or else all of a part's heads together
  float epsilon = 0;
  float clip = 0;                   ///< 0 for none
  const CosSin* cos_sin = nullptr;  ///< [position][head_dim / 2]
  int count = 0;
  const Token* tokens = nullptr;
  void* queries = nullptr;  ///< [token][head][head_dim]

  [[nodiscard]] SWITCHGLU_INLINE int all_heads() const {
    return cache.heads.num_heads + 2 * cache.heads.num_kv_heads;
  }
};

/// A cooperative group's work on one of a token's `all_heads`. The rotation is NeoX's: column i
/// pairs with column i + head_dim / 2. The constructor reads only what is constant during a model's
/// step, so a kernel runs it ahead of its PDL wait.
template <class Group, class X, bool kTransposesKeys>
class RopeHead {
  static constexpr int kPerThread = kMaxHeadDim / 2 / Group::kSize;
  enum Kind : std::uint8_t { kQuery, kKey, kValue };

 public:
  SWITCHGLU_INLINE RopeHead(const RopeAppend& op, int token, int head)
      : op_(op),
        token_(token),
        kind_(head < heads_.num_heads
                  ? kQuery
                  : static_cast<Kind>(kKey + (head - heads_.num_heads) / heads_.num_kv_heads)),
        head_(kind_ == kQuery ? head : (head - heads_.num_heads) % heads_.num_kv_heads) {
    for_each([&](int index, int column) {
      cos_sin_[index] = kind_ == kValue ? RopeAppend::CosSin{1, 0}
                                        : op.cos_sin[token_slot_.position * half_ + column];
      weights_[index] = part_.norm == nullptr ? Halves{1, 1} : read(part_.norm, column);
    });
  }

  SWITCHGLU_INLINE void run() const {
    const X* row = static_cast<const X*>(part_.data) + token_ * part_.stride;
    std::array<Halves, kPerThread> values{};
    for_each([&](int index, int column) { values[index] = read(row, column); });
    const float inverse_rms = part_.norm == nullptr ? 1 : inverse_rms_of(row, values);

    const int slot = token_slot_.position % kPageTokens;
    const bool is_transposed = kTransposesKeys && kind_ == kKey;
    const std::ptrdiff_t stride = is_transposed ? kPageTokens : 1;
    X* to = static_cast<X*>(op_.queries) + (token_ * heads_.num_heads + head_) * heads_.head_dim;
    if (kind_ != kQuery) {
      to = kind_ == kKey ? op_.cache.keys<X>(token_slot_.page, head_)
                         : op_.cache.values<X>(token_slot_.page, head_);
      to += is_transposed ? slot : slot * heads_.head_dim;
    }
    for_each([&](int index, int column) {
      const float low = clipped(values[index].low * inverse_rms * weights_[index].low);
      const float high = clipped(values[index].high * inverse_rms * weights_[index].high);
      const auto [cosine, sine] = cos_sin_[index];
      to[column * stride] = from_float<X>(low * cosine - high * sine);
      to[(column + half_) * stride] = from_float<X>(high * cosine + low * sine);
    });
  }

 private:
  struct Halves {
    float low, high;
  };

  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    for (int index = 0; index < kPerThread; ++index) {
      if (const int column = index * Group::kSize + Group::rank(); column < half_)
        visit(index, column);
    }
  }

  template <class T>
  [[nodiscard]] SWITCHGLU_INLINE Halves read(const T* row, int column) const {
    const T* at = row + head_ * heads_.head_dim + column;
    return {to_float(at[0]), to_float(at[half_])};
  }

  [[nodiscard]] SWITCHGLU_INLINE float inverse_rms_of(
      const X* row, const std::array<Halves, kPerThread>& values) const {
    float squares = 0;
    int columns = heads_.head_dim;
    if (op_.norms_each_head) {
      for (const auto& [low, high] : values) squares += low * low + high * high;
    } else {
      columns *= kind_ == kQuery ? heads_.num_heads : heads_.num_kv_heads;
      for (int i = Group::rank(); i < columns; i += Group::kSize) {
        squares += to_float(row[i]) * to_float(row[i]);
      }
    }
    return 1 / sqrtf(Group::sum(squares) / static_cast<float>(columns) + op_.epsilon);
  }

  /// NaN passes through.
  [[nodiscard]] SWITCHGLU_INLINE float clipped(float value) const {
    const float clip = op_.clip;
    return clip > 0 && fabsf(value) > clip ? copysignf(clip, value) : value;
  }

  const RopeAppend& op_;
  const Heads& heads_ = op_.cache.heads;
  const int half_ = heads_.head_dim / 2;
  const int token_;
  const Kind kind_;
  const int head_;  ///< among the queries, the keys or the values
  const RopeAppend::Part& part_ = op_.parts[kind_];
  const RopeAppend::Token token_slot_ = op_.tokens[token_];
  std::array<RopeAppend::CosSin, kPerThread> cos_sin_{};
  std::array<Halves, kPerThread> weights_{};
};

}  // namespace switchglu
