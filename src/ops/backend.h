#pragma once

// What a device provides to the layers. The layers validate everything first, and split a long call
// into chunks, so a back end sees only sound arguments and a bounded number of tokens.
//
// Some operators have one definition that both devices run. It is a template over a *cooperative
// group*: one thread on the CPU, and a warp or a block on the GPU. A group has these static
// members, of which an operator uses some:
//
//     kSize, rank()      the number of its threads, and which of them this is
//     max, sum           reductions, whose result every thread gets
//     exclusive_sum      the sum of an integer over the lower ranks
//     is_first(flag)     whether this is the lowest rank whose flag is set
//     atomic_add         on memory that the group shares
//     sync()             a barrier
//     publish, await     flags in mapped memory; see ops/handoff.h

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "core/context.h"
#include "formats/stored_layer.h"
#include "ops/experts.h"

namespace switchglu {

/// Any operator, by its arguments. Each is defined in its header in ops/, or in
/// formats/quantizer.h.
using Operator =
    std::variant<const Gemm*, const struct ActivateLowRank*, const struct Add*,
                 const struct AddConvolved*, const struct AddHostResults*, const struct AddRmsNorm*,
                 const struct Argsort*, const struct Attention*, const struct Dequantize*,
                 const struct Embedding*, const struct FetchExperts*, const struct GateNgrams*,
                 const struct GatedActivation*, const struct GatedDeltaRule*,
                 const struct GatherColumns*, const struct GatherRows*, const struct IndexAppend*,
                 const struct InjectAndNorm*, const struct ListExperts*, const struct LogProbs*,
                 const struct MixStreams*, const struct Penalties*, const struct PlaceExperts*,
                 const struct Quantize*, const struct Sample*, const struct SandwichNorm*,
                 const struct SaveHistory*, const struct SelectKeys*, const struct SoftCap*,
                 const struct TopK*, const struct UnpackedGemm*>;

struct GemvChain;

/// Any step of loading. Each is defined in ops/convert.h.
using Conversion = std::variant<const struct ConvertScales*, const struct CopyStrided*,
                                const struct FindBits*, const struct GatherCodes*,
                                const struct MeasureScales*, const struct TransposeAwq*>;

/// A queue of work on a device. The CPU's does everything at once.
class Stream {
 public:
  using Work = std::function<void()>;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// Returns the value for `OpContext::stream`.
  [[nodiscard]] virtual void* handle() const = 0;
  /// Allocates pinned host memory, which is quick to copy and which operators can write to.
  [[nodiscard]] virtual std::shared_ptr<void> allocate_pinned(std::size_t bytes) const = 0;

  /// Either side may be in host memory, which must last until `synchronize`.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Zeroes a GPU's new memory, parts of which may be copied before they are written. The CPU
  /// leaves it, since it has no pages there until then.
  virtual void clear(void* /*memory*/, std::size_t /*bytes*/) {}
  virtual void synchronize() = 0;

  /// Captures `work` in a CUDA graph and returns a function that replays it. `work` must only
  /// enqueue operators. The CPU instead runs it inside one parallel region.
  virtual Work capture(Work work) = 0;

  /// Records the event with a small number of the caller's choice.
  virtual void record_event(int number) = 0;
  /// Returns the time between two events, after `synchronize`.
  [[nodiscard]] virtual double elapsed_seconds(int from, int to) const = 0;
};

/// A point in a stream. Streams are given by their handles.
class Event {
 public:
  Event() = default;
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  virtual ~Event() = default;

  virtual void record(void* stream) = 0;
  /// Has a stream wait for the last `record`, if there was one.
  virtual void hold(void* stream) const = 0;
  /// Has this thread wait for it, asleep.
  virtual void wait() const = 0;
};

/// Returns what copies reach on a PCIe link, which is two thirds of its signalling rate.
constexpr double link_bandwidth_of(int generation, int lanes) {
  return 0.66e9 * lanes * (1 << generation) / 8;
}

/// Pinned host memory that a device's operators can read and write.
struct MappedMemory {
  std::shared_ptr<void> host;
  std::byte* on_device = nullptr;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes) const = 0;
  /// See formats/stored_layer.h. What has been freed goes back to the system in `synchronize`.
  [[nodiscard]] virtual std::shared_ptr<void> allocate_temporary(std::size_t bytes) const {
    return allocate(bytes);
  }
  /// Refuses what the system will not pin.
  [[nodiscard]] virtual MappedMemory allocate_mapped(std::size_t bytes) const = 0;
  /// Returns how much could still be allocated.
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;
  /// Returns an estimate of what a process takes of the device beside its own allocations.
  [[nodiscard]] virtual std::size_t overhead_bytes() const { return 0; }
  /// Returns the bytes a second that the link from the host is built for. It times nothing.
  [[nodiscard]] virtual double link_bandwidth() const { return link_bandwidth_of(4, 16); }
  [[nodiscard]] virtual std::unique_ptr<Event> make_event() const = 0;
  /// Making a stream also loads the kernels that only a model needs.
  [[nodiscard]] virtual std::unique_ptr<Stream> make_stream() const = 0;
  /// Copies from the host or from any device to this one, and waits for the copy.
  virtual void upload(void* to, const void* from, std::size_t bytes) const = 0;
  /// Waits for all the work that this device has been given.
  virtual void synchronize() const {}
  /// Synchronizes, and then copies from this device to the host.
  virtual void download(void* to, const void* from, std::size_t bytes) const = 0;

  /// Runs a conversion on this device's memory, in order with the other steps of loading.
  virtual void convert(const Conversion& conversion) const = 0;
  /// Returns the size of one expert's packed matrix.
  [[nodiscard]] virtual std::size_t packed_bytes(const MatrixSpec& spec) const = 0;
  /// Repacks matrices losslessly to `out`, `slot_bytes` apart. They are on this device or the host.
  virtual void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
                    std::int64_t slot_bytes) const = 0;
  /// Loads the kernels for experts that `FetchExperts` brings, as `pack` does for its own.
  virtual void prepare_to_fetch(const Format& /*format*/) const {}
  /// Restores on this device what `pack` was given, with any learned biases as float32.
  [[nodiscard]] virtual OwnedMatrix unpack(const MatrixSpec& spec,
                                           const std::byte* packed) const = 0;

  /// Chooses the kernel for one chunk. These are pure functions of their arguments and the device.
  [[nodiscard]] virtual CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call,
                                      const OpContext& context) const = 0;
  [[nodiscard]] virtual CallPlan plan(const MatrixSpec& spec, const ExpertCall& call,
                                      const OpContext& context) const = 0;
  /// The result is also enough for the same operator with fewer tokens.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Operator& op) const = 0;

  [[nodiscard]] virtual bool can_run(const GemvChain& /*chain*/,
                                     const OpContext& /*context*/) const {
    return false;
  }

  // No `run` allocates or waits for the device.
  virtual void run(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
                   const OpContext& context) const = 0;
  virtual void run(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
                   const OpContext& context) const = 0;
  /// Runs a chain that it `can_run`.
  virtual void run_chain(const GemvChain& /*chain*/, const OpContext& /*context*/) const {}
  template <class Arguments>
  void run(const Arguments& op, const OpContext& context) const {
    dispatch(&op, context);
  }

 private:
  virtual void dispatch(const Operator& op, const OpContext& context) const = 0;
};

/// Refuses a device that this build or this machine lacks.
const Backend& backend_for(Device device);

/// Runs a conversion on the device that holds its arrays.
template <class Arguments>
void convert(Device device, const Arguments& conversion) {
  backend_for(device).convert(&conversion);
}

/// Copies an array from a device to the host.
template <class T>
std::vector<T> download(Device device, const void* from, std::int64_t count) {
  std::vector<T> values(count);
  if (count > 0) backend_for(device).download(values.data(), from, count * sizeof(T));
  return values;
}

/// Copies an array from the host to new memory on a device.
template <class T>
std::shared_ptr<T> upload(Device device, std::span<const T> values) {
  auto memory = std::static_pointer_cast<T>(allocate(device, values.size_bytes()));
  backend_for(device).upload(memory.get(), values.data(), values.size_bytes());
  return memory;
}

}  // namespace switchglu
