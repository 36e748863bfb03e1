#pragma once

// The one definition of a `Rotation`.

#include <array>
#include <cmath>
#include <cstddef>

#include "backend/attention.h"

namespace switchglu {

/// One of `all_heads` of one token, for a `Team` as `Selector` has it. Column i turns with column
/// i + size / 2, and a lane keeps every `kLanes`-th such couple. Making one reads only what is
/// constant during a model's step.
template <class Team, class X, bool kTransposesKeys>
class Rotator {
  static constexpr int kPlaces = kMaxHeadSize / 2 / Team::kLanes;
  enum Kind : std::uint8_t { kQuery, kKey, kValue };

 public:
  SWITCHGLU_INLINE Rotator(const Rotation& rotation, int token, int head)
      : rotation_(rotation),
        token_(token),
        kind_(head < heads_.queries
                  ? kQuery
                  : static_cast<Kind>(kKey + (head - heads_.queries) / heads_.keys)),
        head_(kind_ == kQuery ? head : (head - heads_.queries) % heads_.keys) {
    for_each([&](int place, int column) {
      turns_[place] =
          kind_ == kValue ? Rotation::Turn{1, 0} : rotation.turns[where_.position * half_ + column];
      weights_[place] = part_.norm == nullptr ? Couple{1, 1} : read(part_.norm, column);
    });
  }

  SWITCHGLU_INLINE void run() const {
    const X* row = static_cast<const X*>(part_.data) + token_ * part_.pitch;
    std::array<Couple, kPlaces> values{};
    for_each([&](int place, int column) { values[place] = read(row, column); });
    const float gain = part_.norm == nullptr ? 1 : gain_of(row, values);

    const int slot = where_.position % kPageTokens;
    const bool is_transposed = kTransposesKeys && kind_ == kKey;
    const std::ptrdiff_t stride = is_transposed ? kPageTokens : 1;
    X* to = static_cast<X*>(rotation_.queries) + (token_ * heads_.queries + head_) * heads_.size;
    if (kind_ != kQuery) {
      to = kind_ == kKey ? rotation_.cache.keys<X>(where_.page, head_)
                         : rotation_.cache.values<X>(where_.page, head_);
      to += is_transposed ? slot : slot * heads_.size;
    }
    for_each([&](int place, int column) {
      const float low = clipped(values[place].low * gain * weights_[place].low);
      const float high = clipped(values[place].high * gain * weights_[place].high);
      const auto [cosine, sine] = turns_[place];
      to[column * stride] = from_float<X>(low * cosine - high * sine);
      to[(column + half_) * stride] = from_float<X>(high * cosine + low * sine);
    });
  }

 private:
  struct Couple {
    float low, high;
  };

  template <class Visit>
  SWITCHGLU_INLINE void for_each(const Visit& visit) const {
    for (int place = 0; place < kPlaces; ++place) {
      if (const int column = place * Team::kLanes + Team::lane(); column < half_)
        visit(place, column);
    }
  }

  template <class T>
  [[nodiscard]] SWITCHGLU_INLINE Couple read(const T* row, int column) const {
    const T* at = row + head_ * heads_.size + column;
    return {to_float(at[0]), to_float(at[half_])};
  }

  [[nodiscard]] SWITCHGLU_INLINE float gain_of(const X* row,
                                               const std::array<Couple, kPlaces>& values) const {
    float squares = 0;
    int columns = heads_.size;
    if (rotation_.norms_each_head) {
      for (const auto& [low, high] : values) squares += low * low + high * high;
    } else {
      columns *= kind_ == kQuery ? heads_.queries : heads_.keys;
      for (int i = Team::lane(); i < columns; i += Team::kLanes) {
        squares += to_float(row[i]) * to_float(row[i]);
      }
    }
    return 1 / sqrtf(Team::sum(squares) / static_cast<float>(columns) + rotation_.epsilon);
  }

  /// NaN stays.
  [[nodiscard]] SWITCHGLU_INLINE float clipped(float value) const {
    const float clip = rotation_.clip;
    return clip > 0 && fabsf(value) > clip ? copysignf(clip, value) : value;
  }

  const Rotation& rotation_;
  const Heads& heads_ = rotation_.cache.heads;
  const int half_ = heads_.size / 2;
  const int token_;
  const Kind kind_;
  const int head_;  ///< in its part
  const Rotation::Part& part_ = rotation_.parts[kind_];
  const Rotation::Token where_ = rotation_.tokens[token_];
  std::array<Rotation::Turn, kPlaces> turns_{};
  std::array<Couple, kPlaces> weights_{};
};

}  // namespace switchglu
