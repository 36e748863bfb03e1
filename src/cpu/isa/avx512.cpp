#include "cpu/isa/avx512.h"

#include "cpu/isa/table.h"

namespace switchglu::cpu {

constinit const Kernels avx512_kernels = make_kernels<Avx512>(Codecs{});

}  // namespace switchglu::cpu
