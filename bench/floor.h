#pragma once

#include <cstddef>
#include <vector>

#include "bench/machine.h"

namespace switchglu::bench {

/// What a run of calls has to read. Call `i` reads from copy `i % copies.size()`.
struct ColdReads {
  std::vector<const std::byte*> copies;
  std::size_t copy_bytes = 0;
  std::vector<std::size_t> call_bytes;  ///< none above `copy_bytes`
};

/// A timer of the whole run for each of the machine's ways to read. The quickest is the floor.
std::vector<Timer> read_timers(Machine& machine, const ColdReads& reads);

/// Bytes a second, in long reads of cold memory.
double read_rate(Device device);

}  // namespace switchglu::bench
