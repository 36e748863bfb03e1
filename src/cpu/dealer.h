#pragma once

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "cpu/layout.h"

namespace switchglu::cpu {

/// Divides a pass's tasks among a region's threads. Each is dealt one run of neighbours, so what a
/// task prefetches for the next is not lost. A thread that has finished its own helps with others'.
class Dealer {
 public:
  explicit Dealer(int threads) : count_(std::min(threads, kMostHands)) {
    std::fill_n(hands_.begin(), count_, Hand{});
  }

  [[nodiscard]] int threads() const { return std::min(omp_get_num_threads(), count_); }

  /// Every thread calls this, and a barrier follows before the next time.
  template <class Task>
  void deal(int tasks, const Task& task) {
    const int me = omp_get_thread_num();
    if (me >= threads()) return;
    // Passes take turns with two counters, so that the next one's can be cleared meanwhile.
    const int turn = hands_[me].turn ^= 1;
    hands_[me].taken[turn ^ 1] = 0;
    for (int i = 0; i < threads(); ++i) {
      const int owner = (me + i) % threads();
      const int first = first_of(owner, tasks);
      const int count = first_of(owner + 1, tasks) - first;
      const std::atomic_ref taken(hands_[owner].taken[turn]);
      while (taken.load(std::memory_order_relaxed) < count) {
        const int index = taken.fetch_add(1, std::memory_order_relaxed);
        if (index < count) task(first + index);
      }
    }
  }

 private:
  static constexpr int kMostHands = 256;

  struct alignas(kCacheLine) Hand {
    std::array<int, 2> taken;
    int turn;
  };

  /// In a thread's run.
  [[nodiscard]] int first_of(int thread, int tasks) const {
    return static_cast<int>(std::int64_t{tasks} * thread / threads());
  }

  int count_;
  std::array<Hand, kMostHands> hands_;
};

}  // namespace switchglu::cpu
