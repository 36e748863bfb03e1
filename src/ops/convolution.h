#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/row_operator.h"
#include "ops/sequences.h"

namespace switchglu {

inline constexpr int kMaxTaps = 4;

/// A causal, depthwise convolution over time, as part of an operator. Each sequence's slot has its
/// last inputs in a ring, at their positions modulo the ring's length.
struct Convolution {
  Strided x = {};
  int channels = 0;
  int taps = 0;
  int dilation = 1;
  const float* weights = nullptr;  ///< [tap][channel]; the last tap is the token's own
  void* history = nullptr;         ///< [slot][history_length][channel], of x's type

  /// The ring has a place more than a token reads, so that a lone token can be saved meanwhile. Its
  /// length is a power of two.
  [[nodiscard]] SWITCHGLU_INLINE int history_length() const {
    int length = kMaxTaps;
    while (length <= (taps - 1) * dilation) length *= 2;
    return length;
  }

  /// Returns the inputs that a tap of token number `index` of the segment sees, or null where they
  /// would lie before the sequence.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE const X* inputs(const Segment& segment, int index, int tap) const {
    const int source = source_of(index, tap);
    return segment.position + source < 0 ? nullptr : row<X>(segment, source);
  }

  /// Returns one channel's sum over all the taps but the token's own. With the loop's fixed bound,
  /// a GPU has all of the loads in flight at once.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE float earlier_taps(const Segment& segment, int index,
                                                    int channel) const {
    std::array<X, kMaxTaps - 1> values{};
    std::array<float, kMaxTaps - 1> factors{};
    for (int tap = 0; tap < kMaxTaps - 1; ++tap) {
      const int source = source_of(index, tap);
      const X* from = row<X>(segment, source) + channel;
      const bool is_seen = source < index && segment.position + source >= 0;
      values[tap] = is_seen ? *from : X{};
      factors[tap] = is_seen ? weights[tap * channels + channel] : 0;
    }
    float sum = 0;
    for (int tap = 0; tap < kMaxTaps - 1; ++tap) sum += factors[tap] * to_float(values[tap]);
    return sum;
  }
  [[nodiscard]] SWITCHGLU_INLINE float own_weight(int channel) const {
    return weights[(taps - 1) * channels + channel];
  }

  /// Saves the segment's last inputs of `count` channels, once nothing needs their history. A
  /// drafted token's slot gets a whole history, so those come before the segment's own slot
  /// changes.
  template <class Group, class X>
  SWITCHGLU_INLINE void save(const Segments& segments, const Segment& segment, int first,
                             int count) const {
    const int histories = segments.draft_slots == nullptr ? 1 : segment.count;
    for (int end = segment.count; end > segment.count - histories; --end) {
      Segment target = segment;
      target.slot = segments.slot_after(segment, end - 1);
      const int earliest = target.slot == segment.slot ? 0 : -segment.position;
      for (int index = std::max(end - history_length(), earliest); index < end; ++index) {
        const X* from = row<X>(segment, index) + first;
        X* to = saved<X>(target, index) + first;
        for_each_column<Group>(count, [&](int i) { to[i] = from[i]; });
      }
    }
  }

  /// Returns the inputs of token number `index` of the segment, or from its history if negative.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE const X* row(const Segment& segment, int index) const {
    return index >= 0 ? x.row<X>(segment.first + index) : saved<X>(segment, index);
  }

  /// Returns that token's place in the history of the segment's slot.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE X* saved(const Segment& segment, int index) const {
    const int length = history_length();
    return static_cast<X*>(history) +
           (std::int64_t{segment.slot} * length + ((segment.position + index) & (length - 1))) *
               channels;
  }

 private:
  [[nodiscard]] SWITCHGLU_INLINE int source_of(int index, int tap) const {
    return index - (taps - 1 - tap) * dilation;
  }
};

/// Saves every segment's history, after the operator that has read the old one.
struct SaveHistory {
  static constexpr int kRowChannels = 512;

  Convolution convolution;
  Segments segments;
  DType dtype = DType::kFloat32;

  [[nodiscard]] SWITCHGLU_INLINE int segment_rows() const {
    return ceil_div(convolution.channels, +kRowChannels);
  }
  [[nodiscard]] int row_count() const { return segments.count * segment_rows(); }

  template <class Group, class X>
  SWITCHGLU_INLINE void run(int row) const {
    const int first = row % segment_rows() * kRowChannels;
    convolution.save<Group, X>(segments, segments.list[row / segment_rows()], first,
                               std::min(convolution.channels - first, +kRowChannels));
  }
};

}  // namespace switchglu
