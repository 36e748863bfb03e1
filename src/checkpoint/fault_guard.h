#pragma once

#include <atomic>
#include <cstddef>
#include <span>

namespace switchglu {

/// Reading a mapped file past its end, as after another program truncated it, raises SIGBUS. While
/// a guard lives, such a read of its range gives zeros instead, in any thread, and is recorded.
///
/// The signal handler is installed only while a guard exists. It passes every other SIGBUS on to
/// the handler that the program had before.
class FaultGuard {
 public:
  /// `range` is a read-only mapping that outlives the guard.
  explicit FaultGuard(std::span<std::byte> range);
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;
  ~FaultGuard();

  [[nodiscard]] bool has_faulted() const { return has_faulted_; }

  /// For the signal handler: if `address` is in a guarded range, maps zeros over that range.
  static bool recover(const void* address);

 private:
  std::span<std::byte> range_;
  std::atomic<bool> has_faulted_ = false;
  FaultGuard* next_ = nullptr;  ///< in the list of all guards
};

}  // namespace switchglu
