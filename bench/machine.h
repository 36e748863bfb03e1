#pragma once

// What a benchmark needs from a device besides the layer: copies, a clock, and its two ceilings.

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "switchglu/tensor.h"

namespace switchglu::bench {

/// Work to be timed, enqueued on a stream.
using Work = std::function<void(void* stream)>;
/// Runs the work once, and returns the seconds that it took.
using Timer = std::function<double()>;

class Machine {
 public:
  Machine() = default;
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  virtual ~Machine() = default;

  [[nodiscard]] virtual std::string name() = 0;

  /// Between host and device, either way. Both wait for the device, before and after.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, std::byte value, std::size_t bytes) = 0;

  /// On a GPU the work is captured once in a graph, which the timer replays.
  [[nodiscard]] virtual Timer timer(const Work& work) = 0;

  /// Only reads `bytes` from aligned memory, in one of `read_styles()` ways. The quickest counts.
  virtual void read(const void* from, std::size_t bytes, int style, void* stream) = 0;
  [[nodiscard]] virtual int read_styles() const = 0;

  /// Returns the FLOP/s of dense GEMMs for `dtype`, if that can be measured.
  [[nodiscard]] virtual std::optional<double> flop_rate(DType dtype) = 0;
};

Machine& machine_for(Device device);
Machine& cpu_machine();
Machine& cuda_machine(int device);

}  // namespace switchglu::bench
