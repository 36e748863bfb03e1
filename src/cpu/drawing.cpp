#include "backend/penalties.h"
#include "backend/sampler.h"
#include "cpu/parallel.h"
#include "cpu/paths.h"
#include "cpu/team.h"

namespace switchglu::cpu {

void run_penalties(const Penalties& penalties) {
  parallel_for(penalties.count > 1, penalties.count,
               [&](int row) { penalties.apply<OneThread>(row); });
}

void run_drawing(const Drawing& drawing) {
  parallel_for(drawing.count > 1, drawing.count, [&](int row) {
    SamplerScratch scratch;
    drawing.tokens[row] = Sampler<OneThread>(drawing, row, scratch).run();
  });
}

}  // namespace switchglu::cpu
