#pragma once

// The CUDA runtime, checked and behind RAII.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <exception>
#include <memory>
#include <string_view>

namespace switchglu::cuda {

/// Throws `std::bad_alloc` or `DeviceError` unless `status` is success.
void check(cudaError_t status, std::string_view doing);

int current_device();

/// Makes a device current for a scope, and opens no context on any other.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool switched_;
};

/// Owns a handle of the current device. That device is current again when the handle is destroyed,
/// or else the runtime would open a context on the thread's default device.
template <class Resource>
std::shared_ptr<Resource> own(Resource* handle, cudaError_t (*destroy)(Resource*)) {
  return {handle, [destroy, device = current_device()](Resource* resource) {
            try {
              const DeviceScope scope(device);
              destroy(resource);
            } catch (const std::exception&) {  // NOLINT(*-empty-catch): CUDA has already shut down
            }
          }};
}

/// On the current device.
std::shared_ptr<void> device_memory(std::size_t bytes);

/// From host memory, in the order of the default stream.
void upload(void* to, const void* from, std::size_t bytes);

/// To host memory, in the order of the default stream. It has finished when it returns.
void download(void* to, const void* from, std::size_t bytes);

/// What the cost model knows of a card.
struct Gpu {
  int multiprocessors = 0;
  double bandwidth = 0;  ///< of its memory, in bytes a second
  double clock = 0;      ///< cycles a second
  int shared_bytes = 0;  ///< the most that one block may have
  /// Whether this build's kernels run as Hopper code here: a kernel may then start before the one
  /// ahead of it has finished.
  bool overlaps_launches = false;
  bool has_wgmma = false;  ///< in the card and in this build
};

/// A kernel that takes one struct.
template <class Arguments>
using Entry = void (*)(Arguments);

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
};

/// Enqueues kernels that begin with a wait for the previous one.
struct Launcher {
  const Gpu& gpu;
  void* stream;

  template <class Arguments>
  void operator()(Entry<Arguments> kernel, const Grid& grid, const Arguments& arguments) const {
    launch(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

  void launch(const void* kernel, const Grid& grid, const void* arguments) const;
};

/// Loads a kernel now rather than in the first call, and lets it have all the shared memory.
/// Kernels overlap on a multiprocessor only if they agree on how much of its cache is shared
/// memory.
void prepare_kernel(const void* kernel, const Gpu& gpu);

template <class Arguments>
void prepare(Entry<Arguments> kernel, const Gpu& gpu) {
  prepare_kernel(reinterpret_cast<const void*>(kernel), gpu);
}

}  // namespace switchglu::cuda
