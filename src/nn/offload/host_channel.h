#pragma once

// The host's side of ops/handoff.h. One *server* thread serves every channel of the process, and
// leads a pool of the CPU's threads while it has work. It spins only for a few milliseconds after
// that. Then it looks once a millisecond while a channel is listening, and otherwise sleeps.

#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>

#include "ops/backend.h"
#include "ops/handoff.h"

namespace switchglu::nn {

/// A mailbox for the calls of one stream.
class HostChannel {
 public:
  /// A device waits so long for a result. A kernel that ran much longer would hang a desktop.
  static constexpr float kTimeoutSeconds = 5;

  /// x and y have so many `columns`.
  HostChannel(Device device, std::int64_t columns);
  HostChannel(const HostChannel&) = delete;
  HostChannel& operator=(const HostChannel&) = delete;
  /// Waits for the device, whose kernels may still need an answer.
  ~HostChannel();

  [[nodiscard]] const Handoff& on_device() const { return on_device_; }

  /// Says whether requests may come. Each `true` also has the server spin, as one is coming soon.
  void listen(bool is_listening);
  /// Throws if the server has failed, or the device has given up waiting, since the last time.
  void check();

 private:
  class Server;

  /// Answers a request, and returns false if there is none.
  bool serve(Server& server);

  Device device_;
  MappedMemory memory_;
  std::shared_ptr<Handoff::Progress> progress_;
  Handoff on_host_, on_device_;
  bool is_listening_ = false;
  std::uint32_t checked_late_call_ = 0;
  std::mutex mutex_;  ///< guards the failure
  std::exception_ptr failure_;
};

}  // namespace switchglu::nn
