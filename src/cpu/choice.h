#pragma once

// Which kernels serve a problem: a pure function of the shapes and the processor.

#include "backend/backend.h"
#include "cpu/kernels.h"

namespace switchglu::cpu {

/// `first` is the call's first product. The size of the workspace is left to the caller.
Kernel choose_kernel(const MatrixSpec& first, const Problem& problem);

const Kernels& kernels_of(const Kernel& kernel);
/// Those that round nothing.
const Kernels& tiled_kernels(std::optional<Isa> cap);

}  // namespace switchglu::cpu
