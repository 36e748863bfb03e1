#include "cpu/threads.h"

#include <omp.h>
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

namespace switchglu::cpu {
namespace {

constexpr std::size_t kMaxPrefetchBytes = 512 << 10;  // for a thread, so that it stays in its cache
constexpr std::size_t kStep = 8 * kCacheLine;         // between two looks at a counter
/// This outlasts the gaps between jobs, even where a GPU runs a layer's other parts between them. A
/// longer wait may be for a core.
constexpr int kSpins = 20000;
constexpr int kSpinsUnderContention = 100;

thread_local ThreadPool* led = nullptr;  // NOLINT(*-non-const-global-variables)

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

bool ThreadPool::may_spin() {
  const char* policy = std::getenv("OMP_WAIT_POLICY");
  return thread_count() <= omp_get_num_procs() &&
         (policy == nullptr || strcasecmp(policy, "passive") != 0);
}

void ThreadPool::run_with_pool(const std::function<void()>& work) {
  ThreadPool pool;
  std::exception_ptr failure;
#pragma omp parallel num_threads(thread_count())
  if (omp_get_thread_num() == 0) {
    omp_set_num_threads(omp_get_num_threads());  // so that `thread_count` stays as it is outside
    led = &pool;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    led = nullptr;
    pool.post(nullptr, nullptr);
  } else {
    pool.follow();
  }
  if (failure) std::rethrow_exception(failure);
}

ThreadPool* ThreadPool::current() { return led; }

void ThreadPool::post(Function function, const void* job) {
  mailbox_.function = function;
  mailbox_.job = job;
  mailbox_.ahead = leader_.ahead;
  mailbox_.jobs.store(++leader_.jobs);
  mailbox_.jobs.notify_all();
}

void ThreadPool::run(Function function, const void* job) {
  post(function, job);
  function(job);
  watch_for_contention();
  leader_.await(finished_, leader_.jobs * (omp_get_num_threads() - 1));
}

void ThreadPool::follow() {
  for (Worker me;;) {
    me.await(mailbox_.jobs, ++me.jobs);
    if (mailbox_.function == nullptr) return;
    me.ahead = mailbox_.ahead;
    mailbox_.function(mailbox_.job);
    if (++finished_ == me.jobs * (omp_get_num_threads() - 1)) finished_.notify_one();
    watch_for_contention();
  }
}

void ThreadPool::Worker::await(const std::atomic<int>& counter, int value) {
  if (ahead.data() != begun) {
    // This is the part that a `WorkStealer` will give it.
    const std::size_t part = ahead.size() / omp_get_num_threads();
    begun = ahead.data();
    unread = ahead.subspan(part * omp_get_thread_num(), std::min(part, kMaxPrefetchBytes));
  }
  int spins = 0;
  for (int seen = counter; seen != value; seen = counter) {
    if (unread.size() >= kStep) {
      for (std::size_t at = 0; at < kStep; at += kCacheLine) __builtin_prefetch(&unread[at], 0, 2);
      unread = unread.subspan(kStep);
    } else if (spins < kSpins) {
      spins = spins == kSpinsUnderContention && is_backing_off() ? kSpins : spins + 1;
      relax();
    } else {
      counter.wait(seen);
    }
  }
}

}  // namespace switchglu::cpu
