#include "cuda/runtime.h"

#include <fmt/format.h>

#include <new>

#include "switchglu/error.h"

namespace switchglu::cuda {

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a failure which the process can survive is not reported again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw DeviceError(fmt::format("CUDA failed while {}: {}", doing, cudaGetErrorString(status)));
}

DeviceScope::DeviceScope(int device) {
  check(cudaGetDevice(&previous_), "asking for the current device");
  switched_ = previous_ != device;
  if (switched_) check(cudaSetDevice(device), "choosing the device");
}

DeviceScope::~DeviceScope() {
  // A failure must not be reported as that of a later launch.
  if (switched_ && cudaSetDevice(previous_) != cudaSuccess) cudaGetLastError();
}

std::shared_ptr<void> device_memory(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating");
  return {memory, cudaFree};
}

void upload(void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) check(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice), "uploading weights");
}

void Launcher::launch(const void* kernel, const Grid& grid, const void* arguments) const {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = &overlap,
                                  .numAttrs = gpu.overlaps_launches ? 1U : 0U};
  // NOLINTNEXTLINE(*-const-cast): the runtime only copies it
  void* only_argument = const_cast<void*>(arguments);
  check(cudaLaunchKernelExC(&config, kernel, &only_argument), "launching a kernel");
}

void prepare_kernel(const void* kernel, const Gpu& gpu) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             gpu.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "setting a kernel's share of the cache");
}

}  // namespace switchglu::cuda
