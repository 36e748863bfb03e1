#include "cuda/cuda_stream.h"

#include <exception>
#include <type_traits>
#include <vector>

#include "cuda/runtime.h"

namespace switchglu::cuda {
namespace {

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

  [[nodiscard]] std::shared_ptr<void> allocate_on_host(std::size_t bytes) const override {
    const DeviceScope scope(device_);
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), "allocating on the host");
    return own(memory, cudaFreeHost);
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(device_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
  }

  void wait() override {
    const DeviceScope scope(device_);
    check(cudaStreamSynchronize(stream_.get()), "running a model");
  }

  Work record(Work work) override {
    const DeviceScope scope(device_);
    const Owned<cudaGraph_t> graph = capture(work);
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiateWithFlags(&made, graph.get(), 0), "preparing a graph");
    return [this, ready = own(made, cudaGraphExecDestroy)] {
      const DeviceScope replay_scope(device_);
      check(cudaGraphLaunch(ready.get(), stream_.get()), "replaying a graph");
    };
  }

  void mark(int number) override {
    const DeviceScope scope(device_);
    while (number >= std::ssize(marks_)) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event), "making an event");
      marks_.push_back(own(event, cudaEventDestroy));
    }
    check(
        cudaEventRecordWithFlags(marks_[number].get(), stream_.get(),
                                 is_capturing_ ? cudaEventRecordExternal : cudaEventRecordDefault),
        "marking the time");
  }

  [[nodiscard]] double seconds(int from, int to) const override {
    const DeviceScope scope(device_);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks_[from].get(), marks_[to].get()),
          "reading the time");
    return 1e-3 * milliseconds;
  }

 private:
  Owned<cudaGraph_t> capture(const Work& work) {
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
  std::vector<Owned<cudaEvent_t>> marks_;
  bool is_capturing_ = false;
};

}  // namespace

std::unique_ptr<Stream> make_stream(int device) { return std::make_unique<CudaStream>(device); }

}  // namespace switchglu::cuda
