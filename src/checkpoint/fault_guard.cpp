#include "checkpoint/fault_guard.h"

#include <sys/mman.h>

#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

namespace switchglu {
namespace {

/// A signal handler cannot take a mutex. This lock cannot deadlock it, because the handler takes
/// the lock only for a fault, and no thread reads a mapping while it holds the lock.
class SpinLock {
 public:
  void lock() {
    while (is_held_.test_and_set(std::memory_order_acquire)) {
    }
  }
  void unlock() { is_held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag is_held_;
};

SpinLock guards_lock;
FaultGuard* first_guard = nullptr;
struct sigaction previous_action;
/// Whether the program put a handler of its own over ours. That handler may call ours.
bool is_displaced = false;

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void handle_sigbus(int number, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;  // Otherwise kill() or raise() sent the signal.
  const int saved_errno = errno;
  const bool has_recovered = info->si_code == BUS_ADRERR && FaultGuard::recover(info->si_addr);
  errno = saved_errno;
  if (has_recovered) return;

  if (!is_function(previous_action)) {
    if (previous_action.sa_handler == SIG_IGN && !is_fault) return;
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    previous_action.sa_sigaction(number, info, context);
  } else {
    previous_action.sa_handler(number);
  }
}

struct sigaction current_action() {
  struct sigaction action{};
  sigaction(SIGBUS, nullptr, &action);
  return action;
}

void install_handler() {
  // On top of a handler that calls ours, ours would call it back without end.
  const struct sigaction current = current_action();
  if (current.sa_sigaction == handle_sigbus || (is_displaced && is_function(current))) return;
  struct sigaction ours{};
  ours.sa_sigaction = handle_sigbus;
  ours.sa_mask = current.sa_mask;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | (current.sa_flags & (SA_NODEFER | SA_RESTART));
  previous_action = current;
  sigaction(SIGBUS, &ours, nullptr);
}

void remove_handler() {
  is_displaced = current_action().sa_sigaction != handle_sigbus;
  if (!is_displaced) sigaction(SIGBUS, &previous_action, nullptr);
}

}  // namespace

FaultGuard::FaultGuard(std::span<std::byte> range) : range_(range) {
  const std::scoped_lock lock(guards_lock);
  next_ = std::exchange(first_guard, this);
  if (next_ == nullptr) install_handler();
}

FaultGuard::~FaultGuard() {
  const std::scoped_lock lock(guards_lock);
  FaultGuard** link = &first_guard;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
  if (first_guard == nullptr) remove_handler();
}

bool FaultGuard::recover(const void* address) {
  const std::scoped_lock lock(guards_lock);
  for (FaultGuard* guard = first_guard; guard != nullptr; guard = guard->next_) {
    const std::span<std::byte> range = guard->range_;
    if (address < range.data() || address >= range.data() + range.size()) continue;
    guard->has_faulted_ = true;
    return mmap(range.data(), range.size(), PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1,
                0) != MAP_FAILED;
  }
  return false;
}

}  // namespace switchglu
