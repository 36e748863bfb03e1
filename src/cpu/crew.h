#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>

#include "cpu/layout.h"

namespace switchglu::cpu {

/// One parallel region that stays open for many short jobs, since opening one costs as much as a
/// small operator. Its first thread leads and the others follow. A thread that waits reads ahead,
/// which keeps the memory busy while others do what needs none. Then it spins, and soon sleeps.
class Crew {
 public:
  /// Whether every thread has a processor, and OMP_WAIT_POLICY lets it spin.
  static bool may_spin();

  /// Calls `work` on this thread, as the leader of a new crew.
  static void lead(const std::function<void()>& work);

  /// The crew that this thread leads, or null.
  static Crew* current();

  /// Calls `job` on every thread, and waits for them all.
  template <class Job>
  void run(const Job& job) {
    run([](const void* erased) { (*static_cast<const Job*>(erased))(); }, &job);
  }

  /// From the end of the next job on, waiting threads prefetch their parts of `bytes`.
  void read_ahead(std::span<const std::byte> bytes) { leader_.ahead = bytes; }

 private:
  using Function = void (*)(const void* job);

  /// What one thread knows by itself.
  struct alignas(kCacheLine) Member {
    int jobs = 0;
    std::span<const std::byte> ahead;
    const std::byte* begun = nullptr;   ///< the last `ahead` that it has started on
    std::span<const std::byte> unread;  ///< of its part of that

    void await(const std::atomic<int>& counter, int value);
  };

  /// The leader writes this, and only between jobs.
  struct alignas(kCacheLine) Notice {
    std::atomic<int> jobs = 0;
    Function function = nullptr;  ///< null dismisses the crew
    const void* job = nullptr;
    std::span<const std::byte> ahead;
  };

  void post(Function function, const void* job);
  void run(Function function, const void* job);
  void follow();

  Notice notice_;
  alignas(kCacheLine) std::atomic<int> finished_ = 0;  ///< jobs, of all the followers together
  Member leader_;
};

}  // namespace switchglu::cpu
