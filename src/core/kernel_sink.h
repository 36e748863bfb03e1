#pragma once

// A way to take a call's kernels one by one, for a host that builds its CUDA graphs node by node.
// That is much quicker than a stream capture, which makes a graph of its own for each call.

#include <array>
#include <functional>
#include <utility>

namespace switchglu {

struct KernelNode {
  void* function;  ///< a `CUfunction`
  std::array<int, 3> blocks, threads;
  int shared_bytes;
  const void* argument;  ///< the only one, which lasts only as long as the sink's call
};

/// While this lives, it gets the kernels that this thread would launch. Each must start only when
/// the one before has finished. It serves a resident layer with a workspace, which enqueues nothing
/// but plain kernels.
class KernelSink {
 public:
  using Take = std::function<void(const KernelNode&)>;

  explicit KernelSink(Take take) : take_(std::move(take)) { current = this; }
  KernelSink(const KernelSink&) = delete;
  KernelSink& operator=(const KernelSink&) = delete;
  ~KernelSink() { current = nullptr; }

  /// Returns this thread's, or null.
  static const Take* active() { return current == nullptr ? nullptr : &current->take_; }

 private:
  static inline thread_local const KernelSink* current = nullptr;
  Take take_;
};

}  // namespace switchglu
