#include "cuda/backend.h"

#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <type_traits>
#include <vector>

#include "core/refuse.h"
#include "core/system.h"
#include "cuda/chain/params.h"
#include "cuda/operators.h"
#include "ops/hyper_connection.h"
#include "ops/indexer.h"
#include "ops/norm.h"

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
  return {.sm_count = attribute(cudaDevAttrMultiProcessorCount),
          // Clocks come in kHz, and memory moves the bus's bits twice a cycle.
          .bandwidth = 2e3 * attribute(cudaDevAttrMemoryClockRate) *
                       attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
          .clock = 1e3 * attribute(cudaDevAttrClockRate),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .has_pdl = architecture >= 90,
          .has_wgmma = kBuiltWithWgmma && architecture == 90 &&
                       attribute(cudaDevAttrComputeCapabilityMajor) == 9};
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int device) : device_(device) {
    const DeviceScope scope(device_);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    stream_ = own(stream, cudaStreamDestroy);
  }

  [[nodiscard]] void* handle() const override { return stream_.get(); }

  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), "allocating on the host");
    return own(memory, cudaFreeHost);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(device_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
  }

  void clear(void* memory, std::size_t bytes) override {
    const DeviceScope scope(device_);
    check(cudaMemsetAsync(memory, 0, bytes, stream_.get()), "clearing");
  }

  void synchronize() override {
    const DeviceScope scope(device_);
    check(cudaStreamSynchronize(stream_.get()), "running a model");
  }

  Work capture(Work work) override {
    const DeviceScope scope(device_);
    const Owned<cudaGraph_t> graph = capture_graph(work);
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiateWithFlags(&made, graph.get(), 0), "preparing a graph");
    return [this, ready = own(made, cudaGraphExecDestroy)] {
      const DeviceScope replay_scope(device_);
      check(cudaGraphLaunch(ready.get(), stream_.get()), "replaying a graph");
    };
  }

  void record_event(int number) override {
    const DeviceScope scope(device_);
    while (number >= std::ssize(events_)) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event), "making an event");
      events_.push_back(own(event, cudaEventDestroy));
    }
    check(
        cudaEventRecordWithFlags(events_[number].get(), stream_.get(),
                                 is_capturing_ ? cudaEventRecordExternal : cudaEventRecordDefault),
        "recording an event");
  }

  [[nodiscard]] double elapsed_seconds(int from, int to) const override {
    const DeviceScope scope(device_);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_[from].get(), events_[to].get()),
          "reading the time");
    return 1e-3 * milliseconds;
  }

 private:
  Owned<cudaGraph_t> capture_graph(const Work& work) {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
          "capturing a graph");
    is_capturing_ = true;
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    is_capturing_ = false;
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_.get(), &graph);
    Owned<cudaGraph_t> owned = graph == nullptr ? nullptr : own(graph, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(status, "capturing a graph");
    return owned;
  }

  int device_;
  Owned<cudaStream_t> stream_;
  std::vector<Owned<cudaEvent_t>> events_;
  bool is_capturing_ = false;
};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int device) : device_(device) {
    const DeviceScope scope(device_);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
          "making an event");
    event_ = own(event, cudaEventDestroy);
  }

  void record(void* stream) override {
    const DeviceScope scope(device_);
    check(cudaEventRecord(event_.get(), static_cast<cudaStream_t>(stream)), "recording an event");
  }
  void hold(void* stream) const override {
    const DeviceScope scope(device_);
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event_.get()), "ordering streams");
  }
  void wait() const override {
    const DeviceScope scope(device_);
    check(cudaEventSynchronize(event_.get()), "running a model");
  }

 private:
  int device_;
  Owned<cudaEvent_t> event_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : device_(device), gpu_(describe(device)) {}

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    return device_memory(bytes);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_temporary(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    return temporary_memory(bytes);
  }

  [[nodiscard]] MappedMemory allocate_mapped(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    // Unlike cudaMallocHost's memory, this lies on huge pages, which the CPU's kernels need.
    bytes = round_up(bytes, kHugePageBytes);
    const std::shared_ptr<void> memory = allocate_host(bytes);
    const cudaError_t status = cudaHostRegister(memory.get(), bytes, cudaHostRegisterMapped);
    if (status != cudaSuccess) {
      cudaGetLastError();
      refuse("{:.2f} GB more of host memory cannot be pinned for cuda:{}: {}",
             1e-9 * static_cast<double>(bytes), device_, cudaGetErrorString(status));
    }
    // A pair's second member is destroyed first.
    const auto both = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
        memory, own(memory.get(), cudaHostUnregister));
    void* on_device = nullptr;
    check(cudaHostGetDevicePointer(&on_device, memory.get(), 0), "mapping host memory");
    return {{both, memory.get()}, static_cast<std::byte*>(on_device)};
  }

  /// A context holds the kernels, and a stack for every thread that an SM can run.
  [[nodiscard]] std::size_t overhead_bytes() const override {
    return (320 + std::size_t{3} * gpu_.sm_count) << 20;
  }

  [[nodiscard]] double link_bandwidth() const override {
    const std::scoped_lock lock(mutex_);
    if (!link_) link_ = pcie_link(device_);
    const std::optional<PcieLink> link = link_;
    return link ? link_bandwidth_of(link->generation, link->lanes) : Backend::link_bandwidth();
  }

  [[nodiscard]] std::unique_ptr<Event> make_event() const override {
    return std::make_unique<CudaEvent>(device_);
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
    prepare_decoder(gpu_);
    prepare_attention(gpu_);
    if constexpr (kBuiltWithWgmma) {
      if (gpu_.has_wgmma) prepare_chain(gpu_);
    }
    prepare_indexer(gpu_);
    prepare_delta_rule(gpu_);
    prepare_row_operators(gpu_);
    return std::make_unique<CudaStream>(device_);
  }

  void upload(void* to, const void* from, std::size_t bytes) const override {
    const DeviceScope scope(device_);
    copy(to, from, bytes);
    check(cudaStreamSynchronize(nullptr), "uploading weights");
  }

  void synchronize() const override {
    const DeviceScope scope(device_);
    check(cudaDeviceSynchronize(), "waiting for the device");
  }

  void download(void* to, const void* from, std::size_t bytes) const override {
    const DeviceScope scope(device_);
    synchronize();
    copy(to, from, bytes);
  }

  void convert(const Conversion& conversion) const override {
    const DeviceScope scope(device_);
    cuda::convert(conversion);
  }

  [[nodiscard]] std::size_t packed_bytes(const MatrixSpec& spec) const override {
    return WeightParts({spec}).bytes;
  }

  void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
            std::int64_t slot_bytes) const override {
    const DeviceScope scope(device_);
    prepare_once(spec.format);
    cuda::pack(spec, experts, out, slot_bytes);
  }

  void prepare_to_fetch(const Format& format) const override {
    const DeviceScope scope(device_);
    prepare_once(format);
    prepare_offload(gpu_);
  }

  [[nodiscard]] OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* packed) const override {
    const DeviceScope scope(device_);
    synchronize();
    return cuda::unpack(spec, packed);
  }

  [[nodiscard]] CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call,
                              const OpContext& context) const override {
    return cuda::plan(spec, path, call, context, gpu_for(context));
  }
  [[nodiscard]] CallPlan plan(const MatrixSpec& spec, const ExpertCall& call,
                              const OpContext& context) const override {
    return cuda::plan(spec, call, context, gpu_for(context));
  }

  [[nodiscard]] std::size_t workspace_bytes(const Operator& any) const override {
    const DeviceScope scope(device_);
    return std::visit(
        [&](const auto* op) -> std::size_t {
          if constexpr (requires { workspace_of(*op, gpu_); }) return workspace_of(*op, gpu_);
          return 0;
        },
        any);
  }

  void run(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
           const OpContext& context) const override {
    const DeviceScope scope(device_);
    launch(weights, call, plan, context, gpu_for(context));
  }
  void run(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
           const OpContext& context) const override {
    const DeviceScope scope(device_);
    launch(weights, call, plan, context, gpu_for(context));
  }

  [[nodiscard]] bool can_run(const GemvChain& chain, const OpContext& context) const override {
    return tile_chain(chain, context, gpu_for(context)).has_value();
  }
  void run_chain(const GemvChain& chain, const OpContext& context) const override {
    const DeviceScope scope(device_);
    if constexpr (kBuiltWithWgmma) launch(chain, context, gpu_for(context));
  }

 private:
  void prepare_once(const Format& format) const {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::count(prepared_, format) > 0) return;
    prepare_experts(format, gpu_);
    prepared_.push_back(format);
  }

  /// `SWITCHGLU_WGMMA=0` makes Hopper stand in for the cards that have neither WGMMA nor its shared
  /// memory.
  [[nodiscard]] Gpu gpu_for(const OpContext& context) const {
    Gpu gpu = gpu_;
    if (context.options.wgmma) return gpu;
    gpu.has_wgmma = false;
    gpu.shared_bytes = std::min(gpu.shared_bytes, 99 << 10);
    return gpu;
  }

  void dispatch(const Operator& any, const OpContext& context) const override {
    const DeviceScope scope(device_);
    std::visit([&](const auto* op) { launch(*op, context, gpu_for(context)); }, any);
  }

  int device_;
  Gpu gpu_;
  mutable std::mutex mutex_;
  mutable std::optional<PcieLink> link_;
  mutable std::vector<Format> prepared_;  ///< those whose kernels are loaded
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
