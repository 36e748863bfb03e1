#pragma once

#include <cstdint>

namespace switchglu::cpu {

/// The CPU's cooperative group. See ops/backend.h.
struct OneThread {
  static constexpr int kSize = 1;

  static int rank() { return 0; }
  template <class Key>
  static Key max(Key value) {
    return value;
  }
  static bool is_first(bool flag) { return flag; }
  static float sum(float value) { return value; }
  static int exclusive_sum(int /*value*/) { return 0; }
  static void atomic_add(std::uint32_t& bin, std::uint32_t weight) { bin += weight; }
  static void sync() {}
};

}  // namespace switchglu::cpu
