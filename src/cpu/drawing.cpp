#include "backend/sampler.h"
#include "cpu/paths.h"
#include "cpu/processor.h"
#include "cpu/team.h"

namespace switchglu::cpu {

void run_drawing(const Drawing& drawing) {
#pragma omp parallel for num_threads(thread_count()) if (drawing.count > 1)
  for (int row = 0; row < drawing.count; ++row) {
    SamplerScratch scratch;
    drawing.tokens[row] = Sampler<OneThread>(drawing, row, scratch).run();
  }
}

}  // namespace switchglu::cpu
