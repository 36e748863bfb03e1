#include "backend/selector.h"

#include "cpu/paths.h"
#include "cpu/processor.h"
#include "cpu/team.h"

namespace switchglu::cpu {

void run_selection(const Selection& selection) {
  constexpr std::int64_t kWorthThreads = 2048;
#pragma omp parallel for num_threads(thread_count()) if (selection.tokens * selection.experts > \
                                                             kWorthThreads)
  for (std::int64_t token = 0; token < selection.tokens; ++token) {
    Selector<OneThread, kMaxExperts>(selection, token).run();
  }
}

}  // namespace switchglu::cpu
