#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace switchglu {

/// A queue of work on a device. The CPU's does everything at once.
class Stream {
 public:
  using Work = std::function<void()>;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// What operators take as their `stream`.
  [[nodiscard]] virtual void* handle() const = 0;

  /// Host memory that is quick to copy, and that operators can write to.
  [[nodiscard]] virtual std::shared_ptr<void> allocate_on_host(std::size_t bytes) const = 0;

  /// Either side may be in host memory, which must last until `wait`.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void wait() = 0;

  /// Gives what does the same as `work`, more cheaply. That only enqueues, and the same each time.
  virtual Work record(Work work) = 0;

  /// Notes the time at which the queue gets here, under a small number.
  virtual void mark(int number) = 0;
  /// Between two marks, after a `wait`.
  [[nodiscard]] virtual double seconds(int from, int to) const = 0;
};

}  // namespace switchglu
