#include "cpu/isa/avx512.h"

#include "cpu/kernels/table.h"

namespace switchglu::cpu {

constinit const Kernels avx512_kernels = make_kernels<Avx512>(Codecs{});

}  // namespace switchglu::cpu
