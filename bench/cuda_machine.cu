#include <algorithm>
#include <map>
#include <mutex>
#include <type_traits>

#include "bench/dense_rate.h"
#include "bench/machine.h"
#include "core/common.h"
#include "cuda/operators.h"
#include "cuda/ptx/sync.cuh"
#include "cuda/runtime.h"

namespace switchglu::bench {
namespace {

using cuda::check;

constexpr int kThreads = 256;

struct Read {
  const uint4* from;
  std::size_t vectors;
};

__device__ unsigned sink;

/// Like the layer, it starts early but reads only after the previous kernel has finished.
template <int kLoads>
__global__ void __launch_bounds__(kThreads) read_kernel(const Read read) {
  cuda::ptx::pdl_wait_and_trigger();
  const std::size_t first = std::size_t{blockIdx.x} * kLoads * kThreads + threadIdx.x;
  uint4 vectors[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (first + i * kThreads < read.vectors) vectors[i] = __ldcs(read.from + first + i * kThreads);
  }
  unsigned seen = 0;
#pragma unroll
  for (const uint4& vector : vectors) seen ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  if (seen == 0x5EED5EED) sink = seen;  // so that the loads cannot be dropped
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Calls `create(&handle)`, and owns the handle.
template <class Handle, class Create>
Owned<Handle> own(cudaError_t (*destroy)(Handle), const Create& create) {
  Handle handle = nullptr;
  check(create(&handle), "preparing a timer");
  return {handle, destroy};
}

class CudaMachine final : public Machine {
 public:
  explicit CudaMachine(int device) : device_(device) {
    const cuda::DeviceScope scope(device_);
    gpu_.has_pdl = cuda::compiled_architecture() >= 90;
  }

  std::string name() override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device_), "asking about the device");
    return properties.name;
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    in_order([&] { return cudaMemcpy(to, from, bytes, cudaMemcpyDefault); });
  }
  void fill(void* to, std::byte value, std::size_t bytes) override {
    in_order([&] { return cudaMemset(to, static_cast<int>(value), bytes); });
  }

  Timer timer(const Work& work) override {
    const cuda::DeviceScope scope(device_);
    const auto stream = own(cudaStreamDestroy, [](auto* out) { return cudaStreamCreate(out); });
    const auto graph = own(cudaGraphDestroy, [&](auto* out) {
      check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), "capturing");
      work(stream.get());
      return cudaStreamEndCapture(stream.get(), out);
    });
    const auto replay = own(cudaGraphExecDestroy,
                            [&](auto* out) { return cudaGraphInstantiate(out, graph.get()); });
    const auto start = own(cudaEventDestroy, [](auto* out) { return cudaEventCreate(out); });
    const auto stop = own(cudaEventDestroy, [](auto* out) { return cudaEventCreate(out); });
    return [=] {
      // The first replay keeps the card busy while the host enqueues the timed one.
      check(cudaGraphLaunch(replay.get(), stream.get()), "replaying");
      check(cudaEventRecord(start.get(), stream.get()), "timing");
      check(cudaGraphLaunch(replay.get(), stream.get()), "replaying");
      check(cudaEventRecord(stop.get(), stream.get()), "timing");
      check(cudaEventSynchronize(stop.get()), "running the timed work");
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing");
      return milliseconds * 1e-3;
    };
  }

  void read(const void* from, std::size_t bytes, int style, void* stream) override {
    const cuda::KernelFn<Read> kernels[] = {read_kernel<2>, read_kernel<4>, read_kernel<8>};
    const Read read{static_cast<const uint4*>(from), bytes / sizeof(uint4)};
    const auto blocks = static_cast<unsigned>(ceil_div(read.vectors, kThreads * (2U << style)));
    cuda::Launcher{gpu_, stream}(kernels[style],
                                 {{std::max(static_cast<int>(blocks), 1)}, {kThreads}}, read);
  }
  [[nodiscard]] int read_styles() const override { return 3; }

  std::optional<double> flop_rate(DType dtype) override {
    const cuda::DeviceScope scope(device_);
    return cublas_flop_rate(Device::cuda(device_), dtype);
  }

 private:
  template <class Transfer>
  void in_order(const Transfer& transfer) const {
    const cuda::DeviceScope scope(device_);
    check(cudaDeviceSynchronize(), "running a kernel");
    check(transfer(), "copying");
    check(cudaDeviceSynchronize(), "copying");
  }

  int device_;
  cuda::Gpu gpu_;
};

}  // namespace

Machine& cuda_machine(int device) {
  static std::mutex mutex;
  static std::map<int, CudaMachine> machines;
  const std::scoped_lock lock(mutex);
  return machines.try_emplace(device, device).first->second;
}

}  // namespace switchglu::bench
