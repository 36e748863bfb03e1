#include "backend/selection.h"

#include <array>

#include "cpu/paths.h"

namespace switchglu::cpu {
namespace {

struct OneThread {
  static constexpr int kLanes = 1;

  static int lane() { return 0; }
  static unsigned max(unsigned value) { return value; }
  static unsigned min(unsigned value) { return value; }
  static float sum(float value) { return value; }
  static void sync() {}
};

}  // namespace

void run_selection(const Selection& selection) {
  constexpr std::int64_t kWorthThreads = 2048;
  constexpr Selection kLargest{.rule = {.top_k = kMaxTopK, .groups = kMaxExperts},
                               .experts = kMaxExperts};
#pragma omp parallel for if (selection.tokens * selection.experts > kWorthThreads)
  for (std::int64_t token = 0; token < selection.tokens; ++token) {
    std::array<std::uint32_t, kLargest.scratch_words()> scratch;
    Selector<OneThread>(selection, token, scratch.data()).run();
  }
}

}  // namespace switchglu::cpu
