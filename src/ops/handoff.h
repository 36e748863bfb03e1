#pragma once

// How a device hands tokens to the CPU and gets their results back, with nothing but kernels. Both
// sides poll a *mailbox* in mapped memory, so the exchange can be part of a CUDA graph.
//
//     device   post: x, ids, scores, asked = n      its own experts      await answered = n, add y
//     host                       sees asked = n, computes y, answered = n
//
// A group needs two more members for this. `publish(flag, value)` sets a flag for the host, after
// all that the group has written. `await(flag, value, seconds)` returns whether the host has set a
// flag in time, and then makes the host's earlier writes visible to the group.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/context.h"
#include "ops/experts.h"
#include "ops/row_operator.h"

namespace switchglu {

/// A hand-off has at most so many tokens. Fetching is quicker for more.
inline constexpr int kMaxHandoffTokens = 256;

/// What the host runs for a request.
class HostTask {
 public:
  HostTask() = default;
  HostTask(const HostTask&) = delete;
  HostTask& operator=(const HostTask&) = delete;
  virtual ~HostTask() = default;

  [[nodiscard]] virtual std::size_t host_workspace_bytes(const ExpertCall& call,
                                                         const OpContext& context) const = 0;
  virtual void run_on_host(const ExpertCall& call, const OpContext& context) const = 0;
};

struct HostRequest {
  const HostTask* task = nullptr;
  int tokens = 0;
  int top_k = 0;
  DType dtype = DType::kFloat32;
  OpContext context = {};  ///< only its settings
};

/// Each side writes cache lines of its own. Requests are numbered from 1.
struct Mailbox {
  alignas(128) std::uint32_t asked = 0;
  /// The device sets this when it gives up waiting, and posts nothing until the host clears it.
  std::uint32_t has_timed_out = 0;
  HostRequest request;
  alignas(128) std::uint32_t answered = 0;
  std::uint32_t has_failed = 0;
};

/// A mailbox and its arrays, at one side's addresses.
struct Handoff {
  /// This is in the device's memory, so that a call without misses never crosses the link.
  struct Progress {
    std::uint32_t posted;
    std::uint32_t is_pending;
  };

  Mailbox* mailbox = nullptr;  ///< null where the host takes no part
  std::int32_t* ids = nullptr;
  float* scores = nullptr;
  std::byte* x = nullptr;
  std::byte* y = nullptr;
  Progress* progress = nullptr;

  /// Posts a call of `x_bytes`. `id_of(pair)` is `kNoId` for a pair that the device keeps.
  template <class Group, class IdOf>
  SWITCHGLU_INLINE void post(const HostRequest& request, const Routing& routing, const void* from,
                             int x_bytes, const IdOf& id_of) const {
    if (Group::max(Group::rank() == 0 ? read_flag(mailbox->has_timed_out) : 0) != 0) return;
    for_each_column<Group>(routing.pairs(), [&](int pair) {
      ids[pair] = id_of(pair);
      scores[pair] = routing.score(pair);
    });
    const auto copy = [&]<class Word>(Word) {
      for_each_column<Group>(x_bytes / static_cast<int>(sizeof(Word)), [&](int i) {
        const auto* word = static_cast<const std::byte*>(from) + i * sizeof(Word);
        std::memcpy(__builtin_assume_aligned(x + i * sizeof(Word), sizeof(Word)),
                    __builtin_assume_aligned(word, sizeof(Word)), sizeof(Word));
      });
    };
    const bool is_wide = (reinterpret_cast<std::uintptr_t>(from) | x_bytes) % 8 == 0;
    is_wide ? copy(std::uint64_t{}) : copy(std::uint16_t{});
    const std::uint32_t number = progress->posted + 1;
    if (Group::rank() == 0) mailbox->request = request;
    Group::publish(mailbox->asked, number);
    if (Group::rank() == 0) progress->posted = number;
  }

  SWITCHGLU_INLINE static std::uint64_t read_flag(const volatile std::uint32_t& flag) {
    return flag;
  }
};

/// y += the host's result, if it was asked for one. If the host fails or stalls, y becomes NaN, and
/// the mailbox says which.
struct AddHostResults {
  Handoff handoff;
  int tokens = 0;
  int columns = 0;
  DType dtype = DType::kFloat32;
  void* y = nullptr;
  float timeout_seconds = 0;

  /// A group takes every `stride`-th token from `first` on.
  template <class Group, class X>
  SWITCHGLU_INLINE void run(int first, int stride) const {
    if (handoff.progress->is_pending == 0) return;
    Mailbox& mailbox = *handoff.mailbox;
    const auto is_set = [](const std::uint32_t& flag) {
      return Group::max(Group::rank() == 0 ? Handoff::read_flag(flag) : 0) != 0;
    };
    bool has_result = !is_set(mailbox.has_timed_out);
    if (has_result && !Group::await(mailbox.answered, handoff.progress->posted, timeout_seconds)) {
      Group::publish(mailbox.has_timed_out, 1);
      has_result = false;
    }
    has_result = has_result && !is_set(mailbox.has_failed);
    for (std::int64_t token = first; token < tokens; token += stride) {
      X* own = static_cast<X*>(y) + token * columns;
      const X* added = reinterpret_cast<const X*>(handoff.y) + token * columns;
      for_each_column<Group>(columns, [&](int i) {
        own[i] = from_float<X>(has_result ? to_float(own[i]) + to_float(added[i]) : NAN);
      });
    }
  }
};

}  // namespace switchglu
