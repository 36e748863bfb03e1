#pragma once

// The gated delta rule in its recurrent form, fused from the convolution to the gated norm. Beside
// a model's GEMMs it is a few percent of the arithmetic, so the CPU needs no chunked form, and its
// bits do not depend on where a step ends.
//
// The columns of a state are independent of each other. It is stored in *panels* of a few vectors
// of them, [panel][key][column], and a panel stays in the cache while some tokens pass through it.

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/one_thread.h"
#include "cpu/ops/gated_activation.h"
#include "ops/delta_rule.h"

namespace switchglu::cpu {

/// One key head of one segment.
template <class Simd, class X>
class RecurrentDeltaRule {
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kTokens = 16;
  static constexpr int kPanelVectors = 4;
  /// A smaller decay would make subnormal products, which are slow.
  static constexpr float kLeastLogDecay = -50;
  static_assert(kDeltaDimMultiple % kLanes == 0);

  struct alignas(kCacheLine) Row : std::array<float, kMaxDeltaDim> {};

 public:
  RecurrentDeltaRule(const GatedDeltaRule& op, const Segment& segment, int key_head)
      : op_(op), segment_(segment), key_head_(key_head) {}

  void run() {
    for (int i = 0; i < heads_.group() && segment_.position == 0; ++i)
      std::fill_n(op_.state_of(segment_.slot, heads_.value_head(key_head_, i)), heads_.state_size(),
                  0.0F);
    for (first_ = 0; first_ < segment_.count; first_ += kTokens) {
      count_ = std::min(segment_.count - first_, +kTokens);
      load_queries_and_keys();
      for (int i = 0; i < heads_.group(); ++i) {
        const int head = heads_.value_head(key_head_, i);
        load_values(head);
        advance(head);
        write(head);
      }
    }
    const auto save = [&](int channel, int count) {
      op_.convolution.save<OneThread, X>(op_.segments, segment_, channel, count);
    };
    save(heads_.query_channel(key_head_), heads_.key_dim);
    save(heads_.key_channel(key_head_), heads_.key_dim);
    for (int i = 0; i < heads_.group(); ++i)
      save(heads_.value_channel(heads_.value_head(key_head_, i)), heads_.value_dim);
  }

 private:
  /// Convolves and activates `size` channels of token number `token` of those in hand.
  void convolve(int token, int channel, int size, Row& to) const {
    const Convolution& convolution = op_.convolution;
    std::array<const X*, kMaxTaps> inputs{};
    for (int tap = 0; tap < convolution.taps; ++tap)
      inputs[tap] = convolution.inputs<X>(segment_, first_ + token, tap);
    for (int i = 0; i < size; i += kLanes) {
      Floats<Simd> sum{};
      for (int tap = 0; tap < convolution.taps; ++tap) {
        if (inputs[tap] == nullptr) continue;
        const float* weights = convolution.weights + std::ptrdiff_t{tap} * convolution.channels;
        sum = Simd::fma(load<Simd>(weights + channel + i),
                        load_as_floats<Simd, X>(inputs[tap] + channel + i), sum);
      }
      store<Simd>(&to[i], sum * Sigmoid<Simd>{}(sum));
    }
  }

  static float dot(const Row& a, const Row& b, int size) {
    Floats<Simd> sums{};
    for (int i = 0; i < size; i += kLanes)
      sums = Simd::fma(load<Simd>(&a[i]), load<Simd>(&b[i]), sums);
    return sum_lanes<Simd>(sums);
  }

  void load_queries_and_keys() {
    const int size = heads_.key_dim;
    const auto load_unit = [&](int token, int channel, float length, Row& row) {
      convolve(token, channel, size, row);
      const float factor = length / sqrtf(dot(row, row, size) + GatedDeltaRule::kUnitEpsilon);
      for (int i = 0; i < size; i += kLanes) store<Simd>(&row[i], load<Simd>(&row[i]) * factor);
    };
    for (int token = 0; token < count_; ++token) {
      load_unit(token, heads_.query_channel(key_head_), 1 / sqrtf(static_cast<float>(size)),
                queries_[token]);
      load_unit(token, heads_.key_channel(key_head_), 1, keys_[token]);
    }
  }

  void load_values(int head) {
    const GatedDeltaRule::Decay decay = op_.decay_of(head);
    for (int token = 0; token < count_; ++token) {
      convolve(token, heads_.value_channel(head), heads_.value_dim, values_[token]);
      const float log_decay = op_.log_decay<X>(segment_.first + first_ + token, head, decay);
      decays_[token] = log_decay < kLeastLogDecay ? 0 : expf(log_decay);
      strengths_[token] = op_.strength<X>(segment_.first + first_ + token, head);
    }
  }

  /// Passes the tokens through the panels from `column` on. Their results replace their values.
  template <int kVectors = kPanelVectors>
  void advance(int head, int column = 0) {
    constexpr int kColumns = kVectors * kLanes;
    const int size = heads_.key_dim;
    for (; column + kColumns <= heads_.value_dim; column += kColumns) {
      const auto panel_after = [&](int token) {
        return op_.state_of(op_.segments.slot_after(segment_, first_ + token), head) +
               std::ptrdiff_t{column} * size;
      };
      for (int token = 0; token < count_; ++token) {
        const float* panel = panel_after(token - 1);
        float* next = panel_after(token);
        const Row& key = keys_[token];
        const Floats<Simd> decay = broadcast<Simd>(decays_[token]);
        float* values = &values_[token][column];
        Floats<Simd> deltas[kVectors] = {};
        for (std::ptrdiff_t k = 0; k < size; ++k) {
          for (std::ptrdiff_t i = 0; i < kVectors; ++i) {
            deltas[i] = Simd::fma(broadcast<Simd>(key[k]),
                                  load<Simd>(panel + k * kColumns + i * kLanes), deltas[i]);
          }
        }
        for (std::ptrdiff_t i = 0; i < kVectors; ++i)
          deltas[i] = (load<Simd>(values + i * kLanes) - decay * deltas[i]) * strengths_[token];

        Floats<Simd> results[kVectors] = {};
        for (std::ptrdiff_t k = 0; k < size; ++k) {
          for (std::ptrdiff_t i = 0; i < kVectors; ++i) {
            const std::ptrdiff_t at = k * kColumns + i * kLanes;
            const Floats<Simd> updated =
                Simd::fma(broadcast<Simd>(key[k]), deltas[i], decay * load<Simd>(panel + at));
            store<Simd>(next + at, updated);
            results[i] = Simd::fma(broadcast<Simd>(queries_[token][k]), updated, results[i]);
          }
        }
        for (std::ptrdiff_t i = 0; i < kVectors; ++i) store<Simd>(values + i * kLanes, results[i]);
      }
    }
    if constexpr (kVectors > 1) advance<1>(head, column);
  }

  void write(int head) const {
    const int size = heads_.value_dim;
    for (int token = 0; token < count_; ++token) {
      const Row& result = values_[token];
      const std::int64_t row = segment_.first + first_ + token;
      const X* z = op_.z.row<X>(row) + head * size;
      X* y = static_cast<X*>(op_.y) + row * heads_.value_size() + head * size;
      const float factor =
          1 / sqrtf(dot(result, result, size) / static_cast<float>(size) + op_.epsilon);
      for (int i = 0; i < size; i += kLanes) {
        const Floats<Simd> logits = load_as_floats<Simd, X>(z + i);
        Floats<Simd> gates = Sigmoid<Simd>{}(logits);
        if (!op_.gate_is_sigmoid) gates *= logits;
        store_as<Simd>(y + i, load<Simd>(&result[i]) * factor * load<Simd>(op_.norm + i) * gates);
      }
    }
  }

  const GatedDeltaRule& op_;
  const DeltaHeads& heads_ = op_.heads;
  const Segment& segment_;
  const int key_head_;
  int first_ = 0, count_ = 0;  ///< the segment's tokens that are in hand
  std::array<Row, kTokens> queries_, keys_, values_;
  std::array<float, kTokens> decays_, strengths_;
};

/// See `Kernels::delta_rule`.
template <class Simd>
void delta_rule(const GatedDeltaRule& op, const Segment& segment, int key_head) {
  visit_float(op.dtype,
              [&]<class X>(X) { RecurrentDeltaRule<Simd, X>(op, segment, key_head).run(); });
}

}  // namespace switchglu::cpu
