#include "bench/floor.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace switchglu::bench {

std::vector<Timer> read_timers(Machine& machine, const ColdReads& reads) {
  const std::size_t copies = reads.copies.size();
  std::vector<Timer> timers;
  timers.reserve(machine.read_styles());
  for (int style = 0; style < machine.read_styles(); ++style) {
    timers.push_back(machine.timer([&machine, reads, copies, style](void* stream) {
      for (std::size_t call = 0; call < reads.call_bytes.size(); ++call) {
        // Each turn reads the next stretch of a copy.
        const std::size_t stretch = round_up(reads.call_bytes[call], 4096);
        const std::size_t stretches = std::max<std::size_t>(reads.copy_bytes / stretch, 1);
        const std::size_t start = call / copies % stretches * stretch;
        machine.read(reads.copies[call % copies] + start, reads.call_bytes[call], style, stream);
      }
    }));
  }
  return timers;
}

}  // namespace switchglu::bench
