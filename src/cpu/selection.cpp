#include "backend/selector.h"

#include "cpu/parallel.h"
#include "cpu/paths.h"
#include "cpu/team.h"

namespace switchglu::cpu {

void run_selection(const Selection& selection) {
  constexpr std::int64_t kWorthThreads = 2048;
  parallel_for(
      selection.tokens * selection.experts > kWorthThreads, selection.tokens,
      [&](std::int64_t token) { Selector<OneThread, kMaxExperts>(selection, token).run(); });
}

}  // namespace switchglu::cpu
