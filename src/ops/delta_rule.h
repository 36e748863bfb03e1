#pragma once

// The gated delta rule of a gated delta-net. Each value head of a sequence has a state S of
// [key_dim][value_dim] in float32, and for each token
//
//     q, k, v = silu(convolution(x));   q = unit(q) / sqrt(key_dim);   k = unit(k)
//     S = decay * S;   S += k (strength * (v - k S));   y = norm(q S) * gate
//
// Several value heads share the q and k of one key head.

#include <cmath>
#include <cstdint>

#include "ops/convolution.h"

namespace switchglu {

/// `key_dim` and `value_dim` are multiples of the first, and at most the second.
inline constexpr int kDeltaDimMultiple = 16;
inline constexpr int kMaxDeltaDim = 128;

struct DeltaHeads {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  /// Whether neighbouring value heads take the key heads in turn, as in ggml, or share one.
  bool is_tiled = false;

  /// Returns how many value heads share a key head.
  [[nodiscard]] SWITCHGLU_INLINE int group() const { return value_heads / key_heads; }
  /// Returns number `index` of those.
  [[nodiscard]] SWITCHGLU_INLINE int value_head(int key_head, int index) const {
    return is_tiled ? index * key_heads + key_head : key_head * group() + index;
  }
  [[nodiscard]] SWITCHGLU_INLINE int key_head_of(int head) const {
    return is_tiled ? head % key_heads : head / group();
  }
  [[nodiscard]] SWITCHGLU_INLINE int key_size() const { return key_heads * key_dim; }
  [[nodiscard]] SWITCHGLU_INLINE int value_size() const { return value_heads * value_dim; }
  [[nodiscard]] SWITCHGLU_INLINE int state_size() const { return key_dim * value_dim; }

  // The convolution's channels are all the queries, all the keys and then all the values.
  [[nodiscard]] SWITCHGLU_INLINE int channels() const { return 2 * key_size() + value_size(); }
  [[nodiscard]] SWITCHGLU_INLINE int query_channel(int key_head) const {
    return key_head * key_dim;
  }
  [[nodiscard]] SWITCHGLU_INLINE int key_channel(int key_head) const {
    return key_size() + key_head * key_dim;
  }
  [[nodiscard]] SWITCHGLU_INLINE int value_channel(int head) const {
    return 2 * key_size() + head * value_dim;
  }
};

/// All of a gated delta-net between its projections.
struct GatedDeltaRule {
  /// `unit` adds this to the sum of the squares.
  static constexpr float kUnitEpsilon = 1e-6F;

  DeltaHeads heads;
  DType dtype = DType::kFloat32;
  Segments segments = {};
  Convolution convolution = {};    ///< without dilation
  Strided z = {};                  ///< the gate's logits, like y
  Strided b = {}, a = {};          ///< [token][value head]
  const float* a_log = nullptr;    ///< [value head]
  const float* dt_bias = nullptr;  ///< [value head]
  const float* norm = nullptr;     ///< [value_dim]
  float epsilon = 0;
  bool gate_is_sigmoid = false;  ///< or else SiLU
  float* states = nullptr;       ///< [slot][value head], each in the device's own order
  void* y = nullptr;             ///< [token][value head][value_dim]

  [[nodiscard]] SWITCHGLU_INLINE float* state_of(int slot, int head) const {
    return states + (std::int64_t{slot} * heads.value_heads + head) * heads.state_size();
  }

  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE float strength(int token, int head) const {
    return sigmoid(to_float(b.row<X>(token)[head]));
  }

  /// A head's weights for its decay.
  struct Decay {
    float rate, bias;
  };
  [[nodiscard]] SWITCHGLU_INLINE Decay decay_of(int head) const {
    return {expf(a_log[head]), dt_bias[head]};
  }
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE float log_decay(int token, int head, Decay decay) const {
    const float step = to_float(a.row<X>(token)[head]) + decay.bias;
    return -decay.rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))));
  }
};

}  // namespace switchglu
