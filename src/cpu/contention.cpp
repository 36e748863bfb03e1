#include "cpu/contention.h"

#include <fcntl.h>
#include <omp.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <new>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/parse.h"
#include "core/system.h"

namespace switchglu::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::nanoseconds;

/// Between two readings of a thread's statistics. It spans several time slices, and a reading takes
/// a thousandth of it.
constexpr milliseconds kWindow{20};

const bool has_wait_policy = std::getenv("OMP_WAIT_POLICY") != nullptr;

/// Reads one line of /proc without allocating. It is empty on a kernel that lacks the file.
std::array<char, 80> read_line(const char* path) {
  std::array<char, 80> text{};
  const int file = open(path, O_RDONLY | O_CLOEXEC);  // NOLINT(*-vararg)
  if (file < 0) return {};
  const bool has_text = read(file, text.data(), text.size() - 1) > 0;
  close(file);
  return has_text ? text : std::array<char, 80>{};
}

/// All are zero on a kernel that does not count them.
SchedulerStats read_stats() {
  auto text = read_line("/proc/thread-self/schedstat");
  char* rest = text.data();
  const auto next = [&] { return std::strtoll(rest, &rest, 10); };
  return {nanoseconds(next()), nanoseconds(next()), next()};
}

/// OpenMP ends the process when it cannot start a thread, so this tries first.
bool can_start_threads(int count) {
  constexpr std::size_t kBytesPerThread = 16 << 20;  // twice the usual stack
  if (count * kBytesPerThread > free_memory()) return false;
  const auto pass = [](void* mutex) -> void* {
    const std::scoped_lock lock(*static_cast<std::mutex*>(mutex));
    return nullptr;
  };
  std::vector<pthread_t> threads(count);
  std::mutex gate;
  std::unique_lock closed(gate);
  int started = 0;
  while (started < count && pthread_create(&threads[started], nullptr, pass, &gate) == 0) ++started;
  closed.unlock();
  for (int i = 0; i < started; ++i) pthread_join(threads[i], nullptr);
  return started == count;
}

/// OpenMP reads its wait policy only when it is loaded, which PyTorch may have done. But it all but
/// stops spinning while it has more threads than processors: see GOMP_SPINCOUNT in GCC's manual. So
/// this starts enough idle ones beside a team of `team_size`. They last as long as their caller.
void oversubscribe(int team_size) {
  const int extra = std::max(omp_get_num_procs() - team_size, 0) + 1;
  try {
    if (!can_start_threads(extra)) return;
  } catch (const std::bad_alloc&) {
    return;
  }
#pragma omp parallel num_threads(extra + 1)
  std::this_thread::yield();  // The compiler would drop an empty region.
}

/// Keeps OpenMP oversubscribed for a while, from a thread of its own.
class Backoff {
 public:
  /// It is never destroyed, since other threads may be in a call while the process exits.
  static Backoff& instance() {
    static auto& backoff = *new Backoff;
    return backoff;
  }

  [[nodiscard]] Clock::time_point end() const { return end_.load(std::memory_order_relaxed); }

  void begin(Clock::time_point now, int team_size) {
    // All threads of a team may see the contention at once, and one of them is enough.
    const std::unique_lock lock(changing_, std::try_to_lock);
    if (!lock || now < end()) return;
    join();
    length_ = next_backoff(length_, now - end());
    end_ = now + length_;
    team_size_ = team_size;
    // Unlike std::thread, this takes nothing from `operator new`, which a call must not.
    if (pthread_t thread{}; pthread_create(&thread, nullptr, hold, this) == 0) thread_ = thread;
  }

  void cancel() {
    const std::scoped_lock lock(changing_);
    {
      const std::scoped_lock waiting(waiting_);
      end_ = Clock::time_point();
    }
    cancelled_.notify_one();
    join();
  }

 private:
  static void* hold(void* backoff) {
    auto& self = *static_cast<Backoff*>(backoff);
    oversubscribe(self.team_size_);
    std::unique_lock lock(self.waiting_);
    self.cancelled_.wait_until(lock, self.end(), [&] { return Clock::now() >= self.end(); });
    return nullptr;
  }

  void join() {
    if (const auto thread = std::exchange(thread_, {})) pthread_join(*thread, nullptr);
  }

  std::atomic<Clock::time_point> end_;
  std::mutex changing_;  ///< guards the next three
  nanoseconds length_{};
  int team_size_ = 0;
  std::optional<pthread_t> thread_;
  std::mutex waiting_;
  std::condition_variable cancelled_;
};

}  // namespace

bool SchedulerStats::shows_contention(const SchedulerStats& before) const {
  // Waking takes this long even on an idle core, in a virtual machine.
  constexpr microseconds kWakeUp{50};
  // Less than a time slice or two may be the system's own housekeeping.
  constexpr milliseconds kMinDelay{5};
  const nanoseconds delay =
      runnable - before.runnable - kWakeUp * (time_slices - before.time_slices);
  return delay >= kMinDelay && 4 * delay >= running - before.running;
}

bool others_are_runnable(std::string_view loadavg, int team_size) {
  // The line is such as "0.52 0.58 0.59 17/311 4242", where 17 threads are runnable.
  const std::string_view fields = loadavg.substr(0, loadavg.find('/'));
  const auto runnable = parse_number<int>(fields.substr(fields.rfind(' ') + 1));
  return !runnable || *runnable > team_size;
}

nanoseconds next_backoff(nanoseconds last, nanoseconds ago) {
  constexpr milliseconds kShortest{50};
  constexpr milliseconds kLongest{3200};
  // Under lasting contention, it takes a window and a few slow calls to see it again.
  const bool has_lasted = ago < std::max<nanoseconds>(5 * kWindow, last / 4);
  return has_lasted ? std::clamp<nanoseconds>(4 * last, kShortest, kLongest) : kShortest;
}

void watch_for_contention() {
  if (has_wait_policy) return;
  thread_local Clock::time_point read_at;
  thread_local SchedulerStats before;
  const Clock::time_point now = Clock::now();
  // The windows are aligned, so that all threads take their readings after the same job.
  const bool is_due = now.time_since_epoch() / kWindow != read_at.time_since_epoch() / kWindow;
  if (!is_due || omp_get_num_threads() == 1) return;
  Backoff& backoff = Backoff::instance();
  if (now < backoff.end()) return;
  const SchedulerStats stats = read_stats();
  // What a thread met before the last backoff ended says nothing of the present.
  if (read_at > backoff.end() && stats.shows_contention(before) &&
      others_are_runnable(read_line("/proc/loadavg").data(), omp_get_num_threads())) {
    backoff.begin(now, omp_get_num_threads());
  }
  read_at = now;
  before = stats;
}

bool is_backing_off() { return Clock::now() < Backoff::instance().end(); }

void end_backoff() { Backoff::instance().cancel(); }

}  // namespace switchglu::cpu
