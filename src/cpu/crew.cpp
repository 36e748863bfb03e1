#include "cpu/crew.h"

#include <omp.h>
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

#include "core/system.h"
#include "cpu/contention.h"

namespace switchglu::cpu {
namespace {

constexpr std::size_t kMostAhead = 512 << 10;  // for a thread, so that it stays in its cache
constexpr std::size_t kStep = 8 * kCacheLine;  // between two looks at a counter
constexpr int kSpins = 2000;  // enough for the gaps between jobs; a longer wait may be for a core
constexpr int kSpinsUnderContention = 100;

thread_local Crew* led = nullptr;  // NOLINT(*-non-const-global-variables)

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

bool Crew::may_spin() {
  const char* policy = std::getenv("OMP_WAIT_POLICY");
  return thread_count() <= omp_get_num_procs() &&
         (policy == nullptr || strcasecmp(policy, "passive") != 0);
}

void Crew::lead(const std::function<void()>& work) {
  Crew crew;
  std::exception_ptr failure;
#pragma omp parallel num_threads(thread_count())
  if (omp_get_thread_num() == 0) {
    omp_set_num_threads(omp_get_num_threads());  // so that `thread_count` stays as it is outside
    led = &crew;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    led = nullptr;
    crew.post(nullptr, nullptr);
  } else {
    crew.follow();
  }
  if (failure) std::rethrow_exception(failure);
}

Crew* Crew::current() { return led; }

void Crew::post(Function function, const void* job) {
  notice_.function = function;
  notice_.job = job;
  notice_.ahead = leader_.ahead;
  notice_.jobs.store(++leader_.jobs);
  notice_.jobs.notify_all();
}

void Crew::run(Function function, const void* job) {
  post(function, job);
  function(job);
  watch_for_contention();
  leader_.await(finished_, leader_.jobs * (omp_get_num_threads() - 1));
}

void Crew::follow() {
  for (Member me;;) {
    me.await(notice_.jobs, ++me.jobs);
    if (notice_.function == nullptr) return;
    me.ahead = notice_.ahead;
    notice_.function(notice_.job);
    if (++finished_ == me.jobs * (omp_get_num_threads() - 1)) finished_.notify_one();
    watch_for_contention();
  }
}

void Crew::Member::await(const std::atomic<int>& counter, int value) {
  if (ahead.data() != begun) {
    // The part that a `Dealer` will give it.
    const std::size_t part = ahead.size() / omp_get_num_threads();
    begun = ahead.data();
    unread = ahead.subspan(part * omp_get_thread_num(), std::min(part, kMostAhead));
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
