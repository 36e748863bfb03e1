#include "nn/offload/host_channel.h"

#include <fmt/format.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "core/arena.h"
#include "switchglu/error.h"

namespace switchglu::nn {

namespace {

using namespace std::chrono_literals;

/// This outlasts the gaps within a step and between steps.
constexpr auto kSpinTime = 5ms;
constexpr auto kPollInterval = 1ms;

Handoff lay_out(Arena& arena, std::int64_t columns) {
  constexpr std::int64_t kPairs = std::int64_t{kMaxHandoffTokens} * kMaxTopK;
  const std::int64_t row_bytes = columns * static_cast<int>(sizeof(float));
  return {arena.take<HandoffMailbox>(1), arena.take<std::int32_t>(kPairs),
          arena.take<float>(kPairs), arena.take<std::byte>(kMaxHandoffTokens * row_bytes),
          arena.take<std::byte>(kMaxHandoffTokens * row_bytes)};
}

}  // namespace

class HostChannel::Server {
 public:
  /// It is never destroyed, since a device may be waiting for it while the process exits.
  static Server& instance() {
    static auto& server = *new Server;
    return server;
  }

  void add(HostChannel& channel) {
    const std::scoped_lock lock(channels_mutex_);
    channels_.push_back(&channel);
  }
  void remove(HostChannel& channel) {
    const std::scoped_lock lock(channels_mutex_);
    std::erase(channels_, &channel);
  }

  void count_listeners(int change, bool wakes) {
    const std::scoped_lock lock(sleep_mutex_);
    listeners_ += change;
    if (!wakes) return;
    if (!has_thread_) std::thread([this] { run(); }).detach();
    has_thread_ = true;
    is_woken_ = true;
    alarm_.notify_one();
  }

  void* workspace(std::size_t bytes) {
    if (bytes > workspace_bytes_) {
      workspace_ = allocate(Device::cpu(), bytes);
      workspace_bytes_ = bytes;
    }
    return workspace_.get();
  }

 private:
  /// A forked child has no thread until it needs one, and nobody waits for its alarm.
  Server() {
    pthread_atfork([] { std::lock(instance().channels_mutex_, instance().sleep_mutex_); },
                   [] { instance().unlock(); },
                   [] {
                     std::construct_at(&instance().alarm_);
                     instance().has_thread_ = false;
                     instance().unlock();
                   });
  }

  void unlock() {
    sleep_mutex_.unlock();
    channels_mutex_.unlock();
  }

  bool serve_all() {
    const std::scoped_lock lock(channels_mutex_);
    bool has_served = false;
    for (HostChannel* channel : channels_) has_served |= channel->serve(*this);
    return has_served;
  }

  void spin() {
    using Clock = std::chrono::steady_clock;
    for (Clock::time_point last = Clock::now(); Clock::now() - last < kSpinTime;) {
      if (serve_all() || is_woken_.exchange(false)) last = Clock::now();
      std::this_thread::yield();
    }
  }

  [[noreturn]] void run() {
    const std::unique_ptr<Stream> cpu = backend_for(Device::cpu()).make_stream();
    for (;;) {
      {
        std::unique_lock lock(sleep_mutex_);
        alarm_.wait(lock, [&] { return listeners_ > 0; });
        alarm_.wait_for(lock, kPollInterval, [&] { return is_woken_.load(); });
      }
      if (is_woken_.exchange(false) || serve_all()) cpu->capture([this] { spin(); })();
    }
  }

  std::mutex channels_mutex_;  ///< which is held while a request is served
  std::vector<HostChannel*> channels_;
  std::mutex sleep_mutex_;
  std::condition_variable alarm_;
  int listeners_ = 0;
  bool has_thread_ = false;
  std::atomic<bool> is_woken_ = false;
  std::shared_ptr<void> workspace_;
  std::size_t workspace_bytes_ = 0;
};

HostChannel::HostChannel(Device device, std::int64_t columns)
    : device_(device),
      progress_(upload<Handoff::Progress>(device, std::array{Handoff::Progress{}})) {
  Arena counted;
  lay_out(counted, columns);
  memory_ = backend_for(device).allocate_mapped(counted.used());
  Arena host(memory_.host.get());
  Arena mapped(memory_.on_device);
  on_host_ = lay_out(host, columns);
  on_device_ = lay_out(mapped, columns);
  on_device_.progress = progress_.get();
  new (on_host_.mailbox) HandoffMailbox;
  Server::instance().add(*this);
}

HostChannel::~HostChannel() {
  try {
    listen(true);
    backend_for(device_).synchronize();
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): a failed device runs no kernel
  }
  listen(false);
  Server::instance().remove(*this);
}

void HostChannel::listen(bool is_listening) {
  const bool was_listening = std::exchange(is_listening_, is_listening);
  Server::instance().count_listeners((is_listening ? 1 : 0) - (was_listening ? 1 : 0),
                                     is_listening);
}

bool HostChannel::serve(Server& server) {
  HandoffMailbox& mailbox = *on_host_.mailbox;
  std::uint32_t answer = std::atomic_ref(mailbox.asked);
  if (HandoffMailbox::answers(mailbox.answered, answer)) return false;
  try {
    const auto& [task, tokens, top_k, dtype, context] = mailbox.request;
    const ExpertCall call{.dtype = dtype,
                          .routing = {.ids = {on_host_.ids},
                                      .scores = on_host_.scores,
                                      .tokens = tokens,
                                      .top_k = top_k},
                          .x = on_host_.x,
                          .y = on_host_.y};
    void* workspace = server.workspace(task->host_workspace_bytes(call, context));
    task->run_on_host(call, context.with_workspace(workspace));
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    answer += HandoffMailbox::kFailed;
  }
  std::atomic_ref(mailbox.answered) = answer;
  return true;
}

void HostChannel::check() {
  const std::exception_ptr failure = [&] {
    const std::scoped_lock lock(mutex_);
    return std::exchange(failure_, nullptr);
  }();
  const std::uint32_t late_call = std::atomic_ref(on_host_.mailbox->last_late_call);
  if (std::exchange(checked_late_call_, late_call) != late_call) {
    throw DeviceError(fmt::format(
        "the CPU did not compute its experts for {} in time: the process was stopped or starved",
        to_string(device_)));
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace switchglu::nn
