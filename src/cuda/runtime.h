#pragma once

// The CUDA runtime, checked and behind RAII.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <string_view>

#include "cuda/gpu.h"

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

struct PcieLink {
  int generation, lanes;
};

/// Returns the best that both a device and its slot are built for, if the driver says.
std::optional<PcieLink> pcie_link(int device);

/// Allocates on the current device.
std::shared_ptr<void> device_memory(std::size_t bytes);
/// Does the same from the stream-ordered pool, for use in the default stream alone.
std::shared_ptr<void> temporary_memory(std::size_t bytes);

/// Copies in any direction, in the order of the default stream.
void copy(void* to, const void* from, std::size_t bytes);

/// Enqueues kernels that follow the PDL protocol in ptx/sync.cuh.
struct Launcher {
  const Gpu& gpu;
  void* stream;

  template <class Arguments>
  void operator()(KernelFn<Arguments> kernel, const Grid& grid, const Arguments& arguments) const {
    launch(reinterpret_cast<const void*>(kernel), grid, &arguments, false);
  }

  /// All the blocks are resident at once, so they may wait for each other. It needs Hopper.
  template <class Arguments>
  void cooperative(KernelFn<Arguments> kernel, const Grid& grid, const Arguments& arguments) const {
    launch(reinterpret_cast<const void*>(kernel), grid, &arguments, true);
  }

  void launch(const void* kernel, const Grid& grid, const void* arguments,
              bool is_cooperative) const;
};

/// Loads a kernel now rather than in the first call, and lets it have all the shared memory.
/// Kernels overlap on an SM only if they agree on its shared-memory carve-out.
void prepare_kernel(const void* kernel, const Gpu& gpu);

template <class Arguments>
void prepare(KernelFn<Arguments> kernel, const Gpu& gpu) {
  prepare_kernel(reinterpret_cast<const void*>(kernel), gpu);
}

}  // namespace switchglu::cuda
