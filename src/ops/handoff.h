#pragma once

// How a device hands tokens to the CPU and gets their results back, with nothing but kernels. Both
// sides poll a *mailbox* in mapped memory, so the exchange can be part of a CUDA graph.
//
//     device   post: x, ids, scores, asked = n      its own experts      await answered = n, add y
//     host                       sees asked = n, computes y, answered = n
//
// A group needs two more members for this. `publish(flag, value)` sets a flag for the host, after
// all that the group has written. `await(flag, is_ready, seconds)` polls a flag until `is_ready` of
// its value, or the time is up. It returns the last value, and makes what the host wrote before
// that visible to the group.

#include <array>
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

/// A 16-byte vector, which a thread moves at once, since each access to the host takes
/// microseconds.
template <class X>
struct alignas(16) HandoffVector : std::array<X, 16 / sizeof(X)> {
  static constexpr int kLength = 16 / sizeof(X);
};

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

/// Each side writes cache lines of its own. Requests have even numbers.
struct HandoffMailbox {
  static constexpr std::uint32_t kFailed = 1;

  alignas(128) std::uint32_t asked = 0;
  std::uint32_t last_late_call = 0;  ///< of those that got no answer in time
  HostRequest request;
  alignas(128) std::uint32_t answered = 0;  ///< the request's number, perhaps plus `kFailed`

  SWITCHGLU_INLINE static bool answers(std::uint32_t answer, std::uint32_t request) {
    return (answer & ~kFailed) == request;
  }
};

/// The rows of x that the host is to get.
struct HandoffInput {
  const void* x = nullptr;
  int columns = 0;
  DeferredNorm norm = {};  ///< that x still lacks, and that the host's copy gets

  template <class Group>
  SWITCHGLU_INLINE void write(std::byte* to, int tokens, DType dtype) const {
    if (norm) {
      visit_float(dtype, [&]<class X>(X) { normalize<Group>(reinterpret_cast<X*>(to), tokens); });
      return;
    }
    const int bytes = tokens * columns * static_cast<int>(size_of(dtype));
    const auto copy = [&]<class Word>(Word) {
      for_each_column<Group>(bytes / static_cast<int>(sizeof(Word)), [&](int i) {
        const auto* word = static_cast<const std::byte*>(x) + i * sizeof(Word);
        std::memcpy(__builtin_assume_aligned(to + i * sizeof(Word), sizeof(Word)),
                    __builtin_assume_aligned(word, sizeof(Word)), sizeof(Word));
      });
    };
    const bool is_wide = (reinterpret_cast<std::uintptr_t>(x) | bytes) % 8 == 0;
    is_wide ? copy(std::uint64_t{}) : copy(std::uint16_t{});
  }

 private:
  /// It starts from the residual, so that it rounds only once.
  template <class Group, class X>
  SWITCHGLU_INLINE void normalize(X* to, int tokens) const {
    constexpr int kLength = HandoffVector<X>::kLength;
    const int runs = columns / DeferredNorm::kRunColumns;
    for (int token = 0; token < tokens; ++token) {
      float squares = 0;
      for_each_column<Group>(runs, [&](int run) { squares += norm.squares[token * runs + run]; });
      const float scale = inverse_rms(Group::sum(squares), columns, norm.epsilon);
      const float* row = norm.residual + std::int64_t{token} * columns;
      for_each_column<Group>(columns / kLength, [&](int at) {
        HandoffVector<X> values;
        for (int i = 0, column = at * kLength; i < kLength; ++i, ++column)
          values[i] = from_float<X>(row[column] * scale * norm.weights[column]);
        reinterpret_cast<HandoffVector<X>*>(to + std::int64_t{token} * columns)[at] = values;
      });
    }
  }
};

/// A mailbox and its arrays, at one side's addresses.
struct Handoff {
  /// This is in the device's memory, so that a call without misses never crosses the link.
  struct Progress {
    /// The last call needed nothing of the host, or has posted, or found the mailbox still in use.
    enum class Call : std::uint8_t { kLocal, kPosted, kTurnedAway };

    std::uint32_t calls;   ///< that have needed the host
    std::uint32_t posted;  ///< the last request's number
    Call call;
    bool is_late;  ///< whether the host may still be reading a request that the device has given up
  };

  HandoffMailbox* mailbox = nullptr;  ///< null where the host takes no part
  std::int32_t* ids = nullptr;
  float* scores = nullptr;
  std::byte* x = nullptr;
  std::byte* y = nullptr;
  Progress* progress = nullptr;

  /// Posts a call. `input` is like a `HandoffInput`, and `id_of(pair)` is `kNoId` for a pair that
  /// the device keeps.
  template <class Group, class Input, class IdOf>
  SWITCHGLU_INLINE void post(const HostRequest& request, const Routing& routing, const Input& input,
                             const IdOf& id_of) const {
    const Progress before = *progress;
    const auto is_free = [&](std::uint32_t answer) {
      return HandoffMailbox::answers(answer, before.posted);
    };
    if (before.is_late && !is_free(Group::await(mailbox->answered, is_free, 0))) {
      if (Group::rank() == 0)
        *progress = {before.calls + 1, before.posted, Progress::Call::kTurnedAway, true};
      return;
    }
    for_each_column<Group>(routing.pairs(), [&](int pair) {
      ids[pair] = id_of(pair);
      scores[pair] = routing.score(pair);
    });
    input.template write<Group>(x, request.tokens, request.dtype);
    if (Group::rank() == 0) mailbox->request = request;
    Group::publish(mailbox->asked, before.posted + 2);
    if (Group::rank() == 0)
      *progress = {before.calls + 1, before.posted + 2, Progress::Call::kPosted, false};
  }

  /// Waits for the answer to the call that was last posted, and returns whether `y` has its result.
  template <class Group>
  [[nodiscard]] SWITCHGLU_INLINE bool await_result(float timeout_seconds) const {
    const std::uint32_t request = progress->posted;
    if (progress->call == Progress::Call::kPosted) {
      const auto is_ready = [&](std::uint32_t answer) {
        return HandoffMailbox::answers(answer, request);
      };
      const std::uint32_t answer = Group::await(mailbox->answered, is_ready, timeout_seconds);
      if (is_ready(answer)) return answer == request;
    }
    if (Group::rank() == 0) progress->is_late = true;
    Group::publish(mailbox->last_late_call, progress->calls);
    return false;
  }
};

/// y += the host's result, if the last call needed one. If the host fails or stalls, y becomes NaN,
/// and the mailbox says which.
struct AddHostResults {
  static constexpr int kRunColumns = DeferredNorm::kRunColumns;  ///< which one thread takes

  Handoff handoff;
  int count = 0;  ///< of y's elements
  DType dtype = DType::kFloat32;
  void* y = nullptr;
  DeferredNorm norm = {};  ///< that has taken the device's result in the place of y
  float timeout_seconds = 0;

  /// This group is number `group` of so many `groups`.
  template <class Group, class X>
  SWITCHGLU_INLINE void run(int group, int groups) const {
    if (handoff.progress->call == Handoff::Progress::Call::kLocal) return;
    const bool has_result = handoff.await_result<Group>(timeout_seconds);
    for (int run = group * Group::kSize + Group::rank(); run * kRunColumns < count;
         run += groups * Group::kSize) {
      norm ? add_to_residual<X>(run, has_result) : add_to_y<X>(run, has_result);
    }
  }

 private:
  using Run = std::array<float, kRunColumns>;

  template <class X>
  using Vectors = std::array<HandoffVector<X>, kRunColumns / HandoffVector<X>::kLength>;

  /// Both take an array that is aligned as its vectors are.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE static Run load_run(const void* array, int run) {
    constexpr int kLength = HandoffVector<X>::kLength;
    const Vectors<X> vectors = static_cast<const Vectors<X>*>(array)[run];
    Run values;
    for (int i = 0; i < kRunColumns; ++i) values[i] = to_float(vectors[i / kLength][i % kLength]);
    return values;
  }
  template <class X>
  SWITCHGLU_INLINE static void store_run(void* array, int run, const Run& values) {
    constexpr int kLength = HandoffVector<X>::kLength;
    Vectors<X> vectors;
    for (int i = 0; i < kRunColumns; ++i)
      vectors[i / kLength][i % kLength] = from_float<X>(values[i]);
    static_cast<Vectors<X>*>(array)[run] = vectors;
  }

  /// The host's array is longer than any call's, so the last run may end past y.
  template <class X>
  [[nodiscard]] SWITCHGLU_INLINE Run host_result(int run, bool has_result) const {
    if (has_result) return load_run<X>(handoff.y, run);
    Run values;
    for (float& value : values) value = NAN;
    return values;
  }

  // In both of these, all loads come before the first store, which might otherwise alias them.

  template <class X>
  SWITCHGLU_INLINE void add_to_y(int run, bool has_result) const {
    X* own = static_cast<X*>(y) + std::int64_t{run} * kRunColumns;
    const int left = count - run * kRunColumns;
    Run sums = host_result<X>(run, has_result);
    for (int i = 0; i < kRunColumns; ++i) sums[i] += i < left ? to_float(own[i]) : 0;
    for (int i = 0; i < kRunColumns; ++i) {
      if (i < left) own[i] = from_float<X>(sums[i]);
    }
  }

  template <class X>
  SWITCHGLU_INLINE void add_to_residual(int run, bool has_result) const {
    Run sums = load_run<float>(norm.residual, run);
    Run weighted = load_run<float>(norm.weights, run % (norm.columns / kRunColumns));
    const Run added = host_result<X>(run, has_result);
    float squares = 0;
    for (int i = 0; i < kRunColumns; ++i) {
      sums[i] += norm.y_scale * added[i];
      weighted[i] *= sums[i];
      squares += sums[i] * sums[i];
    }
    store_run<float>(norm.residual, run, sums);
    store_run<X>(norm.x, run, weighted);
    norm.squares[run] = squares;
  }
};

}  // namespace switchglu
