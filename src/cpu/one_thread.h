#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "ops/row_operator.h"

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
  template <class Integer>
  static Integer exclusive_sum(Integer /*value*/) {
    return 0;
  }
  static void atomic_add(std::uint32_t& bin, std::uint32_t weight) { bin += weight; }
  static void atomic_add(std::uint64_t& count, std::uint64_t more) { count += more; }
  static void sync() {}
};

/// One thread's `Row` of a `VectorOperator`. Its values stay in memory.
struct WholeRow {
  template <class T>
  struct Values {
    const T* data;

    float operator()(int i) const { return to_float(data[i]); }
  };

  int columns;

  template <class T>
  static Values<T> read(const T* from) {
    return {from};
  }
  template <class T>
  static Values<T> read_any(const T* from) {
    return {from};
  }
  template <class T, class Function>
  Values<T> write(T* to, const Function& values) const {  // NOLINT(*-use-nodiscard)
#pragma omp simd
    for (int i = 0; i < columns; ++i) to[i] = from_float<T>(values(i));
    return {to};
  }
  template <class Function>
  [[nodiscard]] float sum(const Function& term) const {
    std::array<float, kRowVector> sums{};
    for (int first = 0; first < columns; first += kRowVector) {
      for (int i = 0; i < kRowVector; ++i) sums[i] += term(first + i);
    }
    return std::accumulate(sums.begin(), sums.end(), 0.0F);
  }
  template <class Function>
  [[nodiscard]] float inverse_rms(const Function& values, float epsilon) const {
    const float squares = sum([&](int i) { return values(i) * values(i); });
    return 1 / std::sqrt(squares / static_cast<float>(columns) + epsilon);
  }
  static float sigmoid(float x) { return switchglu::sigmoid(x); }
  static void wait() {}
};

}  // namespace switchglu::cpu
