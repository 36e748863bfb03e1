#include "cuda/cuda_backend.h"

#include <array>
#include <map>
#include <mutex>

#include "backend/linear.h"
#include "core/refuse.h"
#include "core/system.h"
#include "cuda/cost_model.h"
#include "cuda/cuda_stream.h"
#include "cuda/forward.h"
#include "cuda/operators.h"
#include "cuda/pack.h"
#include "cuda/workspace.h"

namespace switchglu::cuda {
namespace {

int device_attribute(int device, cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the device");
  return value;
}

Gpu describe(int device) {
  const DeviceScope scope(device);
  const auto attribute = [&](cudaDeviceAttr which) { return device_attribute(device, which); };
  const int architecture = compiled_architecture();
  if (architecture == 0) {
    refuse("device cuda:{} has compute capability {}.{}, for which this build has no kernels",
           device, attribute(cudaDevAttrComputeCapabilityMajor),
           attribute(cudaDevAttrComputeCapabilityMinor));
  }
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          // Clocks come in kHz, and memory moves the bus's bits twice a cycle.
          .bandwidth = 2e3 * attribute(cudaDevAttrMemoryClockRate) *
                       attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
          .clock = 1e3 * attribute(cudaDevAttrClockRate),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .overlaps_launches = architecture >= 90,
          .has_wgmma = kBuiltWithWgmma && architecture == 90 &&
                       attribute(cudaDevAttrComputeCapabilityMajor) == 9};
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : device_(device), gpu_(describe(device)) {}

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    return device_memory(bytes);
  }

  [[nodiscard]] std::size_t free_bytes() const override {
    // An integrated GPU shares the system's memory, whose page cache CUDA counts as used.
    if (device_attribute(device_, cudaDevAttrIntegrated) != 0) return free_memory();
    const DeviceScope scope(device_);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking about free memory");
    return free;
  }

  [[nodiscard]] std::unique_ptr<Stream> make_stream() const override {
    const DeviceScope scope(device_);
    for (const DType dtype : kFloatTypes) {
      prepare_norm(dtype, gpu_);
      prepare_rotation(dtype, gpu_);
      prepare_attention(dtype, gpu_);
    }
    prepare_penalties(gpu_);
    prepare_drawing(gpu_);
    return cuda::make_stream(device_);
  }

  void upload(void* to, const void* from, std::size_t bytes) const override {
    const DeviceScope scope(device_);
    cuda::upload(to, from, bytes);
    check(cudaStreamSynchronize(nullptr), "uploading weights");
  }

  void download(void* to, const void* from, std::size_t bytes) const override {
    const DeviceScope scope(device_);
    check(cudaDeviceSynchronize(), "waiting for the device");
    cuda::download(to, from, bytes);
  }

  [[nodiscard]] std::size_t packed_bytes(const MatrixSpec& spec) const override {
    return matrix_in(nullptr, spec).bytes;
  }

  void pack(const MatrixSpec& spec, std::int64_t first, std::span<const HostMatrix> experts,
            std::byte* out) const override {
    const DeviceScope scope(device_);
    if (first == 0) prepare_forward(spec.format, gpu_);
    cuda::pack(spec, static_cast<int>(first), experts, matrix_in(out, spec));
  }

  [[nodiscard]] HostMatrix unpack(const PackedMatrix& matrix, std::int64_t expert) const override {
    const DeviceScope scope(device_);
    check(cudaDeviceSynchronize(), "waiting for the device");
    return cuda::unpack(matrix.spec, static_cast<int>(expert), matrix_in(matrix.data, matrix.spec));
  }

  [[nodiscard]] Kernel select(const GluSpec& spec, const Problem& problem) const override {
    Kernel kernel = choose_kernel(problem, std::array{spec.gate, spec.up, spec.down}, gpu_);
    kernel.workspace_bytes =
        cuda::workspace_bytes(spec, problem, static_cast<KernelKind>(kernel.id));
    return kernel;
  }
  [[nodiscard]] Kernel select(const MatrixSpec& spec, const Problem& problem) const override {
    Kernel kernel = choose_kernel(problem, {&spec, 1}, gpu_);
    kernel.workspace_bytes = cuda::workspace_bytes(spec, problem);
    return kernel;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Attention& attention) const override {
    return cuda::workspace_bytes(attention, gpu_);
  }
  [[nodiscard]] std::size_t workspace_bytes(const Gather& gather) const override {
    return cuda::workspace_bytes(gather);
  }
  [[nodiscard]] std::size_t workspace_bytes(const Linear& linear) const override {
    return cuda::workspace_bytes(linear.weights.spec, linear.problem());
  }
  [[nodiscard]] std::size_t workspace_bytes(const Ordering& ordering) const override {
    const DeviceScope scope(device_);
    return cuda::workspace_bytes(ordering);
  }

  void run(const PackedGlu& weights, const Call& call) const override {
    const DeviceScope scope(device_);
    forward(weights, call, gpu_);
  }
  void run(const PackedMatrix& weights, const Call& call) const override {
    const DeviceScope scope(device_);
    forward(weights, call, gpu_);
  }
  void run(const Linear& linear) const override { launch_here(linear); }
  void run(const Gating& gating) const override { launch_here(gating); }
  void run(const Gather& gather) const override { launch_here(gather); }
  void run(const Selection& selection) const override { launch_here(selection); }
  void run(const Ordering& ordering) const override { launch_here(ordering); }
  void run(const Taking& taking) const override { launch_here(taking); }
  void run(const Adding& adding) const override { launch_here(adding); }
  void run(const IdMapping& mapping) const override { launch_here(mapping); }
  void run(const ColumnGather& gather) const override { launch_here(gather); }
  void run(const GroupsToQuantize& groups) const override { launch_here(groups); }
  void run(const GroupsToDequantize& groups) const override { launch_here(groups); }
  void run(const Embedding& embedding) const override { launch_here(embedding); }
  void run(const Norm& norm) const override { launch_here(norm); }
  void run(const Rotation& rotation) const override { launch_here(rotation); }
  void run(const Attention& attention) const override { launch_here(attention); }
  void run(const Penalties& penalties) const override { launch_here(penalties); }
  void run(const Drawing& drawing) const override { launch_here(drawing); }

 private:
  template <class Operator>
  void launch_here(const Operator& arguments) const {
    const DeviceScope scope(device_);
    launch(arguments, gpu_);
  }

  int device_;
  Gpu gpu_;
};

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

const Backend& backend(int device) {
  static std::mutex mutex;
  // They are never destroyed, since other threads may be in a call while the process exits.
  static auto& backends = *new std::map<int, CudaBackend>;
  const std::scoped_lock lock(mutex);
  if (const auto known = backends.find(device); known != backends.end()) return known->second;
  const int count = device_count();
  if (device < 0 || device >= count) {
    refuse("device cuda:{} is not available: the NVIDIA driver {}", device,
           count == 0 ? "is missing, too old, or sees no GPU" : fmt::format("sees only {}", count));
  }
  return backends.try_emplace(device, device).first->second;
}

}  // namespace switchglu::cuda
