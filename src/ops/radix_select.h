#pragma once

// A radix select finds the least key up to which some weights add up to a wanted sum. It takes a
// pass over the keys for each digit, from the highest down, and sorts nothing. The weights are
// integers, so the order of the additions changes nothing.

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/common.h"

namespace switchglu {

inline constexpr int kDigitBits = 8;
using RadixBins = std::array<std::uint32_t, 1 << kDigitBits>;

template <class Group>
class RadixSelect {
 public:
  /// The group's threads share `bins`.
  SWITCHGLU_INLINE RadixSelect(RadixBins& bins, int key_bits, std::uint32_t wanted)
      : bins_(bins), shift_(key_bits), wanted_(wanted) {}

  [[nodiscard]] SWITCHGLU_INLINE bool is_done() const { return shift_ == 0; }
  /// Returns the greatest key that the digits so far allow, and in the end the result. At least one
  /// digit must have been found.
  [[nodiscard]] SWITCHGLU_INLINE std::uint32_t bound() const {
    return ((digits_ + 1) << shift_) - 1;
  }
  /// Returns how much of the sum the keys with those digits have to provide.
  [[nodiscard]] SWITCHGLU_INLINE std::uint32_t still_wanted() const { return wanted_; }

  /// Finds one more digit. `for_each(count)` calls `count(key, weight)` for this thread's keys.
  template <class ForEach>
  SWITCHGLU_INLINE void find_digit(const ForEach& for_each) {
    const int first = std::min(Group::rank() * kThreadBins, +kBins);
    const int end = std::min(first + kThreadBins, +kBins);
    shift_ -= kDigitBits;
    for (int bin = first; bin < end; ++bin) bins_[bin] = 0;
    Group::sync();
    for_each([&](std::uint32_t key, std::uint32_t weight) {
      if ((key >> shift_) / kBins == digits_)
        Group::atomic_add(bins_[(key >> shift_) % kBins], weight);
    });
    Group::sync();

    // The last bin that has too little before it wins.
    std::uint32_t own = 0;
    for (int bin = first; bin < end; ++bin) own += bins_[bin];
    std::uint32_t before = Group::exclusive_sum(own);
    std::uint64_t last = 0;
    for (int bin = first; bin < end; before += bins_[bin++]) {
      if (before < wanted_) last = static_cast<std::uint64_t>(bin) << 32 | before;
    }
    last = Group::max(last);
    wanted_ -= static_cast<std::uint32_t>(last);
    digits_ = digits_ * kBins + static_cast<std::uint32_t>(last >> 32);
  }

 private:
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kThreadBins = ceil_div(kBins, +Group::kSize);

  RadixBins& bins_;
  int shift_;
  std::uint32_t wanted_;
  std::uint32_t digits_ = 0;
};

}  // namespace switchglu
