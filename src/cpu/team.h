#pragma once

#include <cstdint>

namespace switchglu::cpu {

/// The team for the definitions that the devices share.
struct OneThread {
  static constexpr int kLanes = 1;

  static int lane() { return 0; }
  template <class Key>
  static Key max(Key value) {
    return value;
  }
  static bool is_first(bool flag) { return flag; }
  static float sum(float value) { return value; }
  static void add(std::uint32_t& bin, std::uint32_t weight) { bin += weight; }
  static void meet() {}
};

}  // namespace switchglu::cpu
