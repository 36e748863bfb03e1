// The cache of experts, with the CPU in the place of a GPU. That gains nothing, but it runs the
// policy and the hand-off where there is no GPU.

#include <atomic>
#include <chrono>
#include <cstring>
#include <span>
#include <thread>

#include "cpu/operators.h"
#include "ops/expert_cache.h"

namespace switchglu::cpu {

namespace {

struct PollingThread : OneThread {
  static void publish(std::uint32_t& flag, std::uint32_t value) {
    std::atomic_ref<std::uint32_t>(flag).store(value);
  }

  template <class IsReady>
  static std::uint32_t await(std::uint32_t& flag, const IsReady& is_ready, float seconds) {
    using Clock = std::chrono::steady_clock;
    for (const Clock::time_point start = Clock::now();; std::this_thread::yield()) {
      const bool is_late = Clock::now() - start > std::chrono::duration<float>(seconds);
      const std::uint32_t value = std::atomic_ref(flag);
      if (is_late || is_ready(value)) return value;
    }
  }
};

}  // namespace

void run(const PlaceExperts& op, const OpContext& /*context*/) {
  ExpertUses uses;
  op.run<PollingThread>(uses);
}

void run(const ListExperts& op, const OpContext& /*context*/) {
  ExpertUses uses;
  op.run<OneThread>(uses);
}

void run(const FetchExperts& op, const OpContext& /*context*/) {
  const std::int64_t bytes = op.to.gate.slot_bytes;
  // NOLINTNEXTLINE(*-const-cast): only the kernels' view of the memory is read-only
  auto* slots = const_cast<std::byte*>(op.to.gate.data);
  for (const auto& [expert, to, from] : std::span(op.list.items, *op.list.count)) {
    if (expert < op.first || expert >= op.end) continue;
    std::memcpy(
        slots + to * bytes,
        from == kNoId ? op.host.gate.data + (expert - op.first) * bytes : op.cached + from * bytes,
        bytes);
  }
}

void run(const AddHostResults& op, const OpContext& /*context*/) {
  visit_float(op.dtype, [&]<class X>(X) { op.run<PollingThread, X>(0, 1); });
}

}  // namespace switchglu::cpu
