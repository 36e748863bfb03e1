#include "cuda/runtime.h"

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>

#include "core/kernel_sink.h"
#include "switchglu/error.h"

namespace switchglu::cuda {
namespace {

/// The runtime has loaded the driver by now. Linking to it would fail on machines without one.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

/// The driver and the runtime number their errors alike.
void check_driver(CUresult status, std::string_view doing) {
  check(static_cast<cudaError_t>(status), doing);
}

/// Returns the context that the runtime, and so PyTorch, uses for a device. It stays open.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>;
  const std::scoped_lock lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) {
    const auto retain =
        driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
    check_driver(retain(&context, device), "opening the device");
  }
  return context;
}

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a failure which the process can survive is not reported again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw DeviceError(fmt::format("CUDA failed while {}: {}", doing, cudaGetErrorString(status)));
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "asking for the current device");
  return device;
}

// Switching back with `cudaSetDevice` would open a context on the previous device, which takes
// hundreds of megabytes there. The driver's stack restores what was current, even if nothing was.
DeviceScope::DeviceScope(int device) : switched_(current_device() != device) {
  static const auto push = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  if (switched_) check_driver(push(primary_context(device)), "choosing the device");
}

DeviceScope::~DeviceScope() {
  static const auto pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
  CUcontext context = nullptr;
  if (switched_) pop(&context);
}

// Only NVML knows this. It comes with the driver, and its functions return 0 for success.
std::optional<PcieLink> pcie_link(int device) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  const auto call = [&](const char* name, auto... arguments) {
    auto* function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(library, name));
    return function != nullptr && function(arguments...) == 0;
  };
  if (library == nullptr || !call("nvmlInit_v2")) return std::nullopt;
  std::array<char, 32> bus{};
  void* handle = nullptr;
  PcieLink link{};
  const bool is_known = cudaDeviceGetPCIBusId(bus.data(), bus.size(), device) == cudaSuccess &&
                        call("nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &handle) &&
                        call("nvmlDeviceGetMaxPcieLinkGeneration", handle, &link.generation) &&
                        call("nvmlDeviceGetMaxPcieLinkWidth", handle, &link.lanes);
  call("nvmlShutdown");
  return is_known && link.generation > 0 && link.lanes > 0 ? std::optional(link) : std::nullopt;
}

std::shared_ptr<void> device_memory(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating");
  return own(memory, cudaFree);
}

std::shared_ptr<void> temporary_memory(std::size_t bytes) {
  int has_pool = 0;  // Some virtual GPUs have none.
  check(cudaDeviceGetAttribute(&has_pool, cudaDevAttrMemoryPoolsSupported, current_device()),
        "asking about the device");
  if (has_pool == 0 || bytes == 0) return device_memory(bytes);
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, nullptr), "allocating");
  return own(memory, +[](void* each) { return cudaFreeAsync(each, nullptr); });
}

void copy(void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
}

void Launcher::launch(const void* kernel, const Grid& grid, const void* arguments,
                      bool is_cooperative) const {
  if (const KernelSink::Take* take = KernelSink::active()) {
    if (is_cooperative || grid.cluster_blocks > 1)
      throw std::logic_error("a kernel sink takes only plain launches");
    const auto as_array = [](Dim3 size) { return std::array{size.x, size.y, size.z}; };
    cudaFunction_t function = nullptr;
    check(cudaGetFuncBySymbol(&function, kernel), "finding a kernel");
    (*take)(
        {function, as_array(grid.blocks), as_array(grid.threads), grid.shared_bytes, arguments});
    return;
  }
  const auto as_dim3 = [](Dim3 size) { return dim3(size.x, size.y, size.z); };
  std::array<cudaLaunchAttribute, 2> attributes{};
  auto& [pdl, together] = attributes;
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  if (is_cooperative) {
    together.id = cudaLaunchAttributeCooperative;
    together.val.cooperative = 1;
  } else {
    together.id = cudaLaunchAttributeClusterDimension;
    together.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  const unsigned attribute_count = is_cooperative || grid.cluster_blocks > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{.gridDim = as_dim3(grid.blocks),
                                  .blockDim = as_dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = gpu.has_pdl ? attribute_count : 0U};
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
