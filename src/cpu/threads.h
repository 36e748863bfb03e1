#pragma once

// How operators get their threads, and divide their work among them.

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/system.h"
#include "cpu/contention.h"
#include "cpu/layout.h"
#include "cpu/one_thread.h"

namespace switchglu::cpu {

/// A thread pool inside one OpenMP region, which stays open for many short jobs, since opening one
/// costs as much as a small operator. The first thread is the leader, and posts jobs to the others.
/// A thread that waits prefetches, which keeps the memory busy during operators that need none.
/// Then it spins, and soon sleeps.
class ThreadPool {
 public:
  /// Returns whether every thread has a processor, and OMP_WAIT_POLICY lets it spin.
  static bool may_spin();

  /// Calls `work` on this thread, as the leader of a new pool.
  static void run_with_pool(const std::function<void()>& work);

  /// Returns the pool that this thread leads, or null.
  static ThreadPool* current();

  /// Calls `job` on every thread, and waits for them all.
  template <class Job>
  void run(const Job& job) {
    run([](const void* erased) { (*static_cast<const Job*>(erased))(); }, &job);
  }

  /// From the end of the next job on, waiting threads prefetch their parts of `bytes`.
  void prefetch(std::span<const std::byte> bytes) { leader_.ahead = bytes; }

 private:
  using Function = void (*)(const void* job);

  /// One thread's private state.
  struct alignas(kCacheLine) Worker {
    int jobs = 0;
    std::span<const std::byte> ahead;
    const std::byte* begun = nullptr;   ///< the last `ahead` that it has started on
    std::span<const std::byte> unread;  ///< of its part of that

    void await(const std::atomic<int>& counter, int value);
  };

  /// The leader writes this, and only between jobs.
  struct alignas(kCacheLine) Mailbox {
    std::atomic<int> jobs = 0;
    Function function = nullptr;  ///< null dismisses the pool
    const void* job = nullptr;
    std::span<const std::byte> ahead;
  };

  void post(Function function, const void* job);
  void run(Function function, const void* job);
  void follow();

  Mailbox mailbox_;
  alignas(kCacheLine) std::atomic<int> finished_ = 0;  ///< jobs, of all the followers together
  Worker leader_;
};

/// Calls `job` on every thread of a parallel region, and waits for them all. `is_worth` says
/// whether the work repays waking the other threads.
template <class Job>
void in_parallel(bool is_worth, const Job& job) {
  if (ThreadPool* pool = ThreadPool::current(); pool != nullptr && is_worth) {
    pool->run(job);
    return;
  }
#pragma omp parallel num_threads(thread_count()) if (is_worth)
  {
    job();
    watch_for_contention();
  }
}

/// Calls `task(i)` for each i below `count`. A thread takes neighbours.
template <class Index, class Task>
void parallel_for(bool is_worth, Index count, const Task& task) {
  if (!is_worth) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  in_parallel(true, [&] {
#pragma omp for schedule(static) nowait
    for (Index i = 0; i < count; ++i) task(i);
  });
}

/// Divides a pass's tasks among a region's threads. Each starts with one range of neighbours, so
/// that what a task prefetches for the next is not lost. A thread that has finished its own range
/// steals from the others.
class WorkStealer {
 public:
  explicit WorkStealer(int threads) : count_(std::min(threads, kMaxRanges)) {
    std::fill_n(ranges_.begin(), count_, Range{});
  }

  [[nodiscard]] int threads() const { return std::min(omp_get_num_threads(), count_); }

  /// Every thread calls this, and a barrier follows before the next time.
  template <class Task>
  void run(int tasks, const Task& task) {
    const int me = omp_get_thread_num();
    if (me >= threads()) return;
    // Passes take turns with two counters, so that the next one's can be cleared meanwhile.
    const int turn = ranges_[me].turn ^= 1;
    ranges_[me].taken[turn ^ 1] = 0;
    for (int i = 0; i < threads(); ++i) {
      const int owner = (me + i) % threads();
      const int first = first_of(owner, tasks);
      const int count = first_of(owner + 1, tasks) - first;
      const std::atomic_ref taken(ranges_[owner].taken[turn]);
      while (taken.load(std::memory_order_relaxed) < count) {
        const int index = taken.fetch_add(1, std::memory_order_relaxed);
        if (index < count) task(first + index);
      }
    }
  }

 private:
  static constexpr int kMaxRanges = 256;

  struct alignas(kCacheLine) Range {
    std::array<int, 2> taken;
    int turn;
  };

  /// Returns the first task of a thread's range.
  [[nodiscard]] int first_of(int thread, int tasks) const {
    return static_cast<int>(std::int64_t{tasks} * thread / threads());
  }

  int count_;
  std::array<Range, kMaxRanges> ranges_;
};

}  // namespace switchglu::cpu
