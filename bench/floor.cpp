#include "bench/floor.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/common.h"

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

double read_rate(Device device) {
  constexpr std::size_t kBytes = std::size_t{1} << 30;
  constexpr int kSamples = 7;
  Machine& machine = machine_for(device);
  const std::shared_ptr<void> memory = allocate(device, kBytes);
  machine.fill(memory.get(), std::byte{0x5A}, kBytes);
  double seconds = HUGE_VAL;
  for (const Timer& timer :
       read_timers(machine, {{static_cast<const std::byte*>(memory.get())}, kBytes, {kBytes}})) {
    std::array<double, kSamples> samples{};
    std::ranges::generate(samples, timer);
    std::ranges::sort(samples);
    seconds = std::min(seconds, samples[kSamples / 2]);
  }
  return kBytes / seconds;
}

}  // namespace switchglu::bench
