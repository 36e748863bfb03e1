#pragma once

// OpenMP's threads spin while they wait, which is quickest while each has a core. When other
// programs want those cores, a spinning thread keeps the one that it waits for off the processor,
// and every barrier costs a time slice. So the threads watch their run-queue delay, and back off to
// sleeping waits for a while when it is high. Setting OMP_WAIT_POLICY turns this off.

#include <chrono>
#include <cstdint>
#include <string_view>

namespace switchglu::cpu {

/// Every thread of a parallel region calls this after its job. It mostly just reads the clock.
void watch_for_contention();

/// Returns whether waiting threads should sleep at once.
bool is_backing_off();

/// Ends a backoff, and the threads that it has started.
void end_backoff();

/// What Linux's scheduler has counted for a thread.
struct SchedulerStats {
  std::chrono::nanoseconds running{};
  std::chrono::nanoseconds runnable{};  ///< but waiting for a core
  std::int64_t time_slices = 0;

  /// Returns whether the thread has had to share its core since `before`.
  [[nodiscard]] bool shows_contention(const SchedulerStats& before) const;
};

/// Returns whether /proc/loadavg counts more runnable threads than the team's, or does not say. On
/// an idle machine the scheduler may wake two of the team on one core. Sleeping would only repeat
/// that.
bool others_are_runnable(std::string_view loadavg, int team_size);

/// Returns the length of a backoff, given that of the last one and how long ago it ended. A passing
/// disturbance gets a short one. Under lasting contention they grow, since each new try at spinning
/// costs some time slices.
std::chrono::nanoseconds next_backoff(std::chrono::nanoseconds last, std::chrono::nanoseconds ago);

}  // namespace switchglu::cpu
