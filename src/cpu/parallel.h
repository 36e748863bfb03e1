#pragma once

// How operators get their threads. `is_worth` says whether the work repays waking the others.

#include "core/system.h"
#include "cpu/contention.h"
#include "cpu/crew.h"

namespace switchglu::cpu {

/// Calls `job` on every thread of a parallel region, and waits for them all.
template <class Job>
void in_parallel(bool is_worth, const Job& job) {
  if (Crew* crew = Crew::current(); crew != nullptr && is_worth) {
    crew->run(job);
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

}  // namespace switchglu::cpu
